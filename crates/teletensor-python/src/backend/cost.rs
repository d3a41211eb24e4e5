//! What an op will take beside its outputs, estimated before PyTorch is asked: scratch space, which
//! counts against the memory limit, and time, since a kernel of PyTorch cannot be stopped.
//!
//! Sizes are floats, because an expanded view may have more elements than a product can hold.

use teletensor::backend::{AttentionParams, BinaryOp, Meta, Op, ReduceOp, ScatterOp, Window};
use teletensor::{DType, Error, Result};

use super::view::View;

/// The longest that an op may be expected to run.
const MAX_SECONDS: f64 = 60.0;
/// What a launch takes at the least.
const LAUNCH_SECONDS: f64 = 5e-6;
/// The elements that one thread of a GPU reads in a second.
const GPU_THREAD_SPEED: f64 = 1e7;
/// The most elements that a kernel which works in chunks takes at once: `CHUNK` of the kernels.
const CHUNK: f64 = (1 << 22) as f64;
/// Where more terms than this may meet in one element, the kernels add floats as `f64`.
const MAX_F32_TERMS: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct Hardware {
    pub is_cpu: bool,
    pub is_cuda: bool,
    pub threads: usize,
}

impl Hardware {
    /// The elements that a modest device of this kind reads or writes in a second.
    fn elements(self) -> f64 {
        if self.is_cpu { 1e9 * self.threads as f64 } else { 1e11 }
    }

    /// The multiply-adds that its matmuls do in a second.
    fn products(self, dtype: DType) -> f64 {
        match (dtype, self.is_cpu) {
            (DType::F32 | DType::F64, true) => 1e10 * self.threads as f64,
            (DType::F16 | DType::BF16, true) => 2e9 * self.threads as f64,
            (DType::F32, false) => 1e13,
            (DType::F16 | DType::BF16, false) => 1e14,
            (DType::F64, false) => 2e11,
            _ => self.elements() / 2.0,
        }
    }
}

pub struct Cost {
    pub seconds: f64,
    /// In bytes.
    pub scratch: u64,
}

#[derive(Default)]
struct Work {
    products: f64,
    /// Those that are visited beside one pass over the output.
    elements: f64,
    scratch: f64,
}

impl Cost {
    /// That of `op`, or its refusal if it would keep the device from others for minutes.
    #[inline]
    pub fn of(op: &Op, inputs: &[View], out: &Meta, hardware: Hardware) -> Result<Self> {
        let Work { products, elements, scratch } = work(op, inputs, out, hardware);
        let seconds = LAUNCH_SECONDS
            + products / hardware.products(out.dtype)
            + (elements + count(&out.shape)) / hardware.elements()
            + if hardware.is_cpu { 0.0 } else { serial_steps(op, inputs, out) / GPU_THREAD_SPEED };
        if seconds > MAX_SECONDS {
            return Err(Error::invalid(format!(
                "it would run for about {seconds:.0} s, and PyTorch cannot stop a kernel; cut it \
                 into ops of under {MAX_SECONDS} s"
            )));
        }
        Ok(Self { seconds, scratch: scratch as u64 })
    }
}

/// How many elements one thread of a GPU visits, in the kernels that give it a whole window or line.
#[inline]
fn serial_steps(op: &Op, inputs: &[View], out: &Meta) -> f64 {
    match (op, inputs) {
        (Op::Pool2d { window, .. } | Op::MaxPool2dIndices { window }, [x]) => {
            taps(window, x.dims(), &out.shape) / count(&out.shape)
        }
        (&Op::Cumsum { dim, .. }, [x]) if count(&x.dims()[dim + 1..]) > 1.0 => x.dims()[dim] as f64,
        _ => 0.0,
    }
}

#[inline]
fn count(dims: &[usize]) -> f64 {
    dims.iter().map(|size| *size as f64).product()
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// The bytes of `x` once it is packed, in the type that it is computed in.
fn wide(x: &View) -> f64 {
    count(x.dims()) * x.dtype.size().max(4) as f64
}

/// The same for the inputs that a kernel has to pack or widen first.
fn prepared(inputs: &[View]) -> f64 {
    inputs.iter().filter(|x| is_half(x.dtype) || !x.layout.is_contiguous()).map(wide).sum()
}

#[inline]
fn work(op: &Op, inputs: &[View], out: &Meta, hardware: Hardware) -> Work {
    let made = count(&out.shape);
    let made_bytes = made * out.dtype.size().max(4) as f64;
    let passes = |elements: f64, scratch: f64| Work { products: 0.0, elements, scratch };
    let read = || inputs.iter().map(|x| count(x.dims())).sum::<f64>();
    let mut work = match (op, inputs) {
        (Op::Arange { .. }, _) => passes(made, 8.0 * made),
        (Op::Random { .. }, _) => passes(100.0 * made, 48.0 * made.min(CHUNK)),
        (Op::Cast { dtype }, [x]) if x.dtype.is_float() && !dtype.is_float() => {
            passes(4.0 * made, 18.0 * made)
        }
        (Op::Binary { op } | Op::BinaryScalar { op, .. }, _) => match op {
            BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul if !is_half(out.dtype) => Work::default(),
            BinaryOp::FloorDivide | BinaryOp::Remainder => passes(8.0 * made, 4.0 * made_bytes),
            _ if is_half(out.dtype) && inputs.len() == 1 => passes(made, 2.0 * made_bytes),
            _ => Work::default(),
        },
        (Op::Where, _) if hardware.is_cpu && out.dtype == DType::F32 && made <= 4.0 * CHUNK => {
            passes(3.0 * made, 3.0 * made_bytes)
        }
        (Op::Reduce { op, .. }, [x]) => match op {
            ReduceOp::Sum | ReduceOp::Prod if !x.dtype.is_float() => passes(read(), 16.0 * read()),
            ReduceOp::Prod => passes(read(), 2.0 * wide(x)),
            ReduceOp::Sum | ReduceOp::Mean if is_half(x.dtype) && hardware.is_cpu => {
                passes(read(), wide(x))
            }
            _ => passes(read(), 0.0),
        },
        (Op::ArgReduce { .. }, _) => passes(read(), 8.0 * made),
        (Op::Cumsum { .. }, _) => passes(read(), 2.0 * made_bytes),
        (Op::Sort { .. }, _) => passes(100.0 * read(), 40.0 * read()),
        (Op::Softmax { .. }, _) => passes(4.0 * made, prepared(inputs)),
        (Op::Fft { .. }, _) => passes(30.0 * made, 8.0 * made_bytes),
        (Op::Matmul { .. }, [a, b]) => matmul(a, b, out, hardware),
        (Op::Linear { .. }, [x, weight, _]) => {
            let is_copied = |it: &&View| it.dtype != x.dtype || !it.layout.is_contiguous();
            let scratch = inputs.iter().filter(is_copied).map(wide).sum();
            Work { products: made * weight.dims()[1] as f64, elements: read(), scratch }
        }

        (Op::IndexSelect { .. }, [x, index]) => {
            let packing = if x.layout.is_contiguous() { 0.0 } else { wide(x) };
            passes(0.0, packing + 2.0 * wide(index))
        }
        (&Op::Scatter { op: ScatterOp::Set, dim }, [x, index, source]) => {
            let distinct = index.unexpanded();
            let lines = count(distinct.dims()) / distinct.dims()[dim].max(1) as f64;
            let order = 8.0 * lines * (x.dims()[dim] + 3 * index.dims()[dim]) as f64;
            passes(4.0 * count(index.dims()), order + wide(source))
        }
        (&(Op::Scatter { dim, .. } | Op::IndexAdd { dim }), [x, index, source]) => {
            let is_scatter = matches!(op, Op::Scatter { .. });
            let terms = if is_scatter { index.dims()[dim] } else { index.numel() };
            let is_widened = is_half(x.dtype) || terms > MAX_F32_TERMS;
            let copies = if is_widened { 2.0 * (wide(x) + wide(source)) } else { 0.0 };
            passes(4.0 * count(source.dims()), copies + prepared(&inputs[2..]) + 4.0 * wide(index))
        }
        (Op::SliceAssignAt { .. } | Op::CacheWrite, [x, source, rest @ ..]) => {
            // A paged cache has a place for the last writer of each of its tokens.
            let tokens = if rest.len() == 2 { count(&[x.dims()[0], x.dims()[2]]) } else { 0.0 };
            passes(count(source.dims()), 6.0 * wide(source) + 8.0 * tokens)
        }

        (Op::Norm { .. } | Op::GroupNorm { .. } | Op::Rope { .. }, _) => {
            passes(4.0 * made, prepared(inputs) + 2.0 * made_bytes)
        }
        (Op::BatchNorm { .. } | Op::BatchNormTrain { .. } | Op::BatchNormGrad { .. }, _) => {
            passes(4.0 * made, prepared(inputs))
        }
        (Op::NormGrad { .. } | Op::GroupNormGrad { .. }, _) => {
            passes(10.0 * made, prepared(inputs) + 6.0 * made_bytes)
        }
        (Op::Conv2d { params }, [_, weight, ..]) => {
            convolution(inputs, out, weight.dims(), &out.shape, params.groups, hardware)
        }
        (Op::ConvTranspose2d { params, .. }, [y, weight, ..]) => {
            convolution(inputs, out, weight.dims(), y.dims(), params.groups, hardware)
        }
        (Op::Conv2dWeightGrad { params, .. }, [_, y]) => {
            convolution(inputs, out, &out.shape, y.dims(), params.groups, hardware)
        }
        (Op::Pool2d { window, .. } | Op::MaxPool2dIndices { window }, [x]) => {
            let reordered = if hardware.is_cpu { wide(x) + 3.0 * made_bytes } else { 0.0 };
            let scratch = prepared(inputs) + reordered + 3.0 * made_bytes;
            passes(taps(window, x.dims(), &out.shape), scratch)
        }
        (Op::AvgPool2dGrad { window, .. }, [y]) => {
            passes(taps(window, &out.shape, y.dims()), prepared(inputs) + 2.0 * made_bytes)
        }
        (Op::MaxPool2dGrad { .. }, _) => passes(read(), prepared(inputs) + made_bytes),
        (Op::Attention { params }, [q, k, v, rest @ ..]) => {
            attention(params, [q, k, v], rest, hardware, 1.0)
        }
        (Op::AttentionGrad { params }, [q, k, v, _, rest @ ..]) => {
            attention(params, [q, k, v], rest, hardware, 3.0)
        }
        (Op::SgdStep { .. } | Op::AdamStep { .. }, _) => {
            passes(read(), prepared(inputs) + 2.0 * made_bytes)
        }
        _ => Work::default(),
    };
    // It is computed as `i64`.
    if out.dtype == DType::U32 && !matches!(op, Op::Full { .. } | Op::Contiguous) {
        work.scratch = 2.0 * (work.scratch + made_bytes);
    }
    work
}

fn matmul(a: &View, b: &View, out: &Meta, hardware: Hardware) -> Work {
    let batch = &out.shape[..out.shape.len() - 2];
    let inner = a.dims()[a.dims().len() - 1] as f64;
    let made = count(&out.shape);
    // BLAS takes matrices with one stride of 1, that lie evenly apart. oneDNN, which has the CPU's
    // half precision, also needs them distinct.
    let copied = |x: &View| {
        let rank = x.dims().len();
        let matrices = x.layout.only(0..rank - 2).expand(batch).merged();
        let matrix = x.layout.only(rank - 2..rank);
        let are_rows = |[rows, columns]: [usize; 2]| {
            matrix.strides()[columns] == 1 && matrix.strides()[rows] >= matrix.dims()[columns]
        };
        let is_regular = matrix.is_contiguous() || are_rows([0, 1]) || are_rows([1, 0]);
        let is_folded = rank == 2 && a.layout.is_contiguous();
        let is_even = match matrices.strides() {
            [0] => !(hardware.is_cpu && is_half(out.dtype)),
            strides => strides.len() == 1,
        };
        let copies = match (is_regular, is_even || is_folded) {
            (true, true) => 0.0,
            _ if is_folded => 1.0,
            _ => count(batch),
        };
        copies * count(matrix.dims()) * out.dtype.size() as f64
    };
    let extra = match out.dtype {
        dtype if !dtype.is_float() => 24.0 * made.max(CHUNK.min(made * inner)),
        dtype if dtype != b.dtype && b.dims().len() > 2 => wide(b),
        dtype if dtype != b.dtype => 4.0 * (made + count(b.dims()).min(CHUNK).max(inner)),
        _ => 0.0,
    };
    let elements = count(a.dims()) + count(b.dims());
    Work { products: made * inner, elements, scratch: copied(a) + copied(b) + extra }
}

/// A convolution with these filters and this output, or one of its gradients.
fn convolution(
    inputs: &[View],
    out: &Meta,
    filters: &[usize],
    output: &[usize],
    groups: usize,
    hardware: Hardware,
) -> Work {
    let size = out.dtype.size().max(4) as f64;
    // The libraries copy tensors into their own layouts. Without one, the CPU unfolds the patches.
    let copies = inputs.iter().map(wide).sum::<f64>() + count(&out.shape) * size;
    let patches = count(&output[2..]) * count(&filters[1..]) * groups as f64;
    let images = match out.dtype {
        _ if !hardware.is_cpu => 0.0,
        DType::F32 => 1.0,
        _ => output[0] as f64,
    };
    let products = count(output) * count(&filters[1..]);
    Work { products, elements: copies / size, scratch: copies + images * patches * size }
}

/// How many elements all windows of a pool have.
fn taps(window: &Window, input: &[usize], output: &[usize]) -> f64 {
    match window {
        Window::Sliding { kernel, .. } => count(output) * count(kernel),
        Window::Adaptive { .. } => {
            let along = |(from, to): (&usize, &usize)| (*from + 2 * *to) as f64;
            let planes = input.len() - 2;
            let plane: f64 = input[planes..].iter().zip(&output[planes..]).map(along).product();
            count(&input[..planes]) * plane
        }
    }
}

fn attention(
    params: &AttentionParams,
    [q, k, v]: [&View; 3],
    rest: &[View],
    hardware: Hardware,
    passes: f64,
) -> Work {
    let [mask, _, table] = params.optional(rest);
    let (batch, heads, queries, size) = (q.dims()[0], q.dims()[1], q.dims()[2], q.dims()[3]);
    let value_size = v.dims()[3];
    let mut keys = table.map_or(1, |table| table.dims()[1]) * k.dims()[2];
    if params.causal && !params.positioned {
        keys = keys.min(queries);
    }
    let scores = count(&[batch, heads, queries, keys]);
    let widths = (size + value_size) as f64;
    let has_flash = hardware.is_cpu
        || (hardware.is_cuda && q.dtype != DType::F64 && size.is_multiple_of(8) && size <= 256);
    let is_fused = has_flash && size == value_size && params.softcap.is_none();
    let is_plain = !params.positioned && params.window.is_none() && mask.is_none();
    let matrices = |mask: View| count(&mask.dims()[..mask.dims().len().saturating_sub(2)]);
    let masks = mask.map(View::unexpanded).map_or(1.0, matrices);
    let masks = if params.positioned { masks * batch as f64 } else { masks };
    let mask_elements = if is_plain { 0.0 } else { scores.min(masks * count(&[queries, keys])) };
    let key_heads = if hardware.is_cpu && is_fused { k.dims()[1] } else { heads };
    let elements =
        2.0 * widths * (count(&[batch, key_heads, keys]) + count(&[batch, heads, queries]))
            + 3.0 * mask_elements
            + if is_fused { 0.0 } else { 4.0 * scores };
    Work {
        products: passes * scores * widths,
        elements: elements + passes * scores / 4.0,
        scratch: passes.min(2.0) * elements * q.dtype.size().max(4) as f64,
    }
}
