//! The routines for a matmul of many rows, most of which are cubek's.

use cubek_matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek_matmul::multi_level::Strategy;
use cubek_matmul::multi_level::components::tile::TileMatmulKind;
use cubek_matmul::multi_level::routines::TileSizeSelection;
use cubek_matmul::multi_level::routines::batch::ordered_double_buffering::OrderedSelectionArgs;
use cubek_matmul::multi_level::routines::batch::simple::SimpleArgs;
use cubek_matmul::multi_level::routines::batch::simple_unit::SimpleUnitSelectionArgs;
use cubek_matmul::routine::BlueprintStrategy::Inferred;
use cubek_std::InputBinding;
use tensor_ir::{DType, Layout, Meta, Op, Precision, Result};

use super::{Product, registers};
use crate::context::Context;
use crate::cubek::Call;
use crate::features::{Features, element};
use crate::kernels::{elementwise, quantized};
use crate::tune::{choose, size_class};
use crate::view::View;

/// The least work that goes to tensor cores, and the least for which plain routines are tuned.
const LEAST_FOR_TENSOR_CORES: u64 = 1 << 18;
const LEAST_TUNED: u64 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Routine {
    Registers,
    /// The same with wider tiles.
    WideRegisters,
    /// cubek's plain routines, with tiles in shared memory.
    SmallUnit,
    LargeUnit,
    DoubleUnit,
    /// cubek's routines for tensor cores.
    Simple,
    SimpleMultiRow,
    /// With two stages, so many subgroups, and so many rows of tiles for each.
    Ordered {
        planes: u32,
        rows: u32,
    },
}

use Routine::*;

const PLAIN: [Routine; 5] = [Registers, LargeUnit, DoubleUnit, WideRegisters, SmallUnit];
const TENSOR_CORES: [Routine; 5] = [
    Ordered { planes: 2, rows: 1 },
    Ordered { planes: 4, rows: 2 },
    Ordered { planes: 8, rows: 2 },
    Simple,
    SimpleMultiRow,
];

/// The dtype in which tensor cores may multiply it, if the device has them.
pub fn tensor_core_dtype(features: &Features, product: &Product) -> Option<DType> {
    let dtype = match (product.a.dtype, product.precision) {
        (DType::F32, Precision::Medium) => DType::BF16,
        (dtype, _) if dtype == product.b.dtype => dtype,
        _ => return None,
    };
    features.tile(dtype).map(|_| dtype)
}

fn class(product: &Product, out: &View) -> String {
    let sizes = product.sizes().map(size_class).join(" ");
    let [a, b] = [&product.a, &product.b].map(|x| {
        format!(
            "{}{}",
            x.dtype,
            if x.layout.strides().ends_with(&[1]) { "" } else { " transposed" }
        )
    });
    format!(
        "matmul {sizes} of {a} and {b} {:?} {:?} as {}",
        product.format, product.precision, out.dtype
    )
}

pub fn multiply(cx: &mut Context, product: &Product, out: &View) -> Result<()> {
    let [_, m, n, k] = product.sizes();
    let features = &cx.gpu.features;
    let has_tensor_cores = tensor_core_dtype(features, product).is_some();
    let tunes_widely = cx.gpu.tunes_widely();
    let (rivals, others) =
        if has_tensor_cores && n.min(k) >= 16 && product.work() >= LEAST_FOR_TENSOR_CORES {
            (&TENSOR_CORES[..if tunes_widely { 5 } else { 1 }], &PLAIN[..1])
        } else if m.min(n) >= 64 && product.work() >= LEAST_TUNED {
            (&PLAIN[..if tunes_widely { 5 } else { 4 }], &[][..])
        } else {
            (&PLAIN[..1], &[][..])
        };
    choose(cx, || class(product, out), rivals, others, |cx, routine| run(cx, routine, product, out))
}

fn run(cx: &mut Context, routine: Routine, product: &Product, out: &View) -> Result<()> {
    let tile_matmul = TileMatmulKind::Cmma;
    let unit = |tile_size| Strategy::SimpleUnit(Inferred(SimpleUnitSelectionArgs { tile_size }));
    let simple =
        |multi_rows| Strategy::SimpleCyclicCmma(Inferred(SimpleArgs { tile_matmul, multi_rows }));
    let strategy = match routine {
        Registers => return registers::multiply(cx, product, &[], out),
        WideRegisters => return registers::multiply_spans(cx, product, &[], out, 4),
        SmallUnit => unit(TileSizeSelection::MinTileSize),
        LargeUnit => unit(TileSizeSelection::MaxTileSize),
        DoubleUnit => Strategy::DoubleUnit(Default::default()),
        Simple => simple(false),
        SimpleMultiRow => simple(true),
        Ordered { planes, rows } => Strategy::OrderedDoubleCmma(Inferred(OrderedSelectionArgs {
            tile_matmul,
            partition_k: Some(2),
            row_count: Some(planes),
            rows_per_plane: Some(rows),
        })),
    };
    // A plain routine would multiply half precision as that, so it gets `f32`.
    let narrow =
        tensor_core_dtype(&cx.gpu.features, product).filter(|_| TENSOR_CORES.contains(&routine));
    let dtype = narrow.unwrap_or(DType::F32);
    let [batch, m, n, k] = product.sizes();
    let b = match product.format {
        Some(format) => quantized::dequantize(
            cx,
            &product.b.transposed(),
            format,
            &Meta::new(&[batch, n, k], dtype)?,
        )?
        .transposed(),
        None => product.b.clone(),
    };
    let a = prepared(cx, &product.a, batch, dtype)?;
    let b = prepared(cx, &b, batch, dtype)?;
    let direct = matrices(out, batch)
        .filter(|it| it.layout.strides()[2] == 1 && [dtype, DType::F32].contains(&it.dtype));
    let result = match &direct {
        Some(direct) => direct.clone(),
        None => cx.allocate(&[batch, m, n], DType::F32)?,
    };

    let [lhs, rhs] = [a.binding()?, b.binding()?].map(|it| InputBinding::new(it, element(dtype)));
    let globals =
        MatmulGlobalElems { lhs: element(dtype), rhs: element(dtype), out: element(result.dtype) };
    let target = result.binding()?;
    let kernel = format!("{routine:?} {}", class(product, &result));
    let call =
        Call { kernel, out: &result, work: product.work(), uses_tensor_cores: narrow.is_some() };
    cx.call_cubek(call, |client| {
        let mut types = MatmulElems::from_globals(&globals);
        cubek_matmul::launch::launch_ref(&strategy.into(), client, lhs, rhs, target, &mut types)
    })?;
    match direct {
        Some(_) => Ok(()),
        None => {
            let result = result.with(Layout::packed(out.dims()));
            elementwise::apply(cx, &Op::Cast { dtype: out.dtype }, &[result], out, None)
        }
    }
}

/// `x` as `[batch, rows, columns]`, if cubek can take it as it lies: its matrices one after the other,
/// with rows or columns that are contiguous, and either packed or aligned for any vector.
fn matrices(x: &View, batch: usize) -> Option<View> {
    let [rows, columns] = *x.dims().last_chunk()?;
    let layout = x.layout.reshape(&[batch, rows, columns])?;
    let [apart, down, along] = *layout.strides().first_chunk()?;
    let (lines, len, pitch) = match (down, along) {
        (_, 1) => (rows, columns, down),
        (1, _) => (columns, rows, along),
        _ => return None,
    };
    let apart = if batch == 1 { lines * pitch } else { apart };
    let is_packed = pitch == len && apart == lines * pitch;
    let is_aligned = pitch >= len && apart >= lines * pitch && (pitch | apart).is_multiple_of(8);
    let x = x.with(Layout::of(layout.offset, [(batch, apart), (rows, down), (columns, along)]));
    ((is_packed || is_aligned) && x.is_bindable()).then_some(x)
}

/// `x` as cubek takes it, which is a copy if it is not `dtype` or does not lie so.
fn prepared(cx: &mut Context, x: &View, batch: usize, dtype: DType) -> Result<View> {
    if let Some(x) = matrices(x, batch).filter(|x| x.dtype == dtype) {
        return Ok(x);
    }
    let is_transposed = x.transposed().layout.strides().ends_with(&[1]);
    let turned = |x: &View| if is_transposed { x.transposed() } else { x.clone() };
    let copy = elementwise::cast(cx, &turned(x), dtype)?;
    let [rows, columns] = [2, 1].map(|back| copy.dims()[copy.dims().len() - back]);
    Ok(turned(&copy.with(Layout::packed(&[batch, rows, columns]))))
}
