//! Attention. No matrix of scores is ever stored, and keys outside the queries' causal window are
//! never read.
//!
//! The heads that share a key head are taken together: a *row* is one query of one of them, and the
//! rows of a query are neighbours.

pub mod gradient;
mod problem;
pub mod teams;
pub mod tiles;

use cubek_attention::forward::definition::{AttentionGlobalTypes, AttentionOptions};
use cubek_attention::forward::launch::{BlueprintStrategy, Strategy, launch_ref};
use cubek_attention::forward::routines::blackbox_accelerated::BlackboxAcceleratedStrategy;
use tensor_ir::{AttentionParams, DType, RangeSubject, Result};

use super::{copy, elementwise, index};
use crate::context::Context;
use crate::cubek::{Call, refusal};
use crate::features::{Speed, element};
use crate::tune::{choose, size_class};
use crate::view::View;
pub use problem::Attention;

/// The least work that goes to tensor cores, and the least for which plain routines are tuned.
const LEAST_FOR_TENSOR_CORES: u64 = 1 << 18;
const LEAST_TUNED: u64 = 1 << 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Routine {
    /// Teams of threads that hold about so many vectors of each of their rows.
    Teams { quads: usize, rows: usize },
    /// Tensor cores, on tiles of up to so many rows.
    Tiles { rows: usize },
    /// cubek's for tensor cores, with so many subgroups in a workgroup.
    Cubek { planes: u8 },
}

const TEAMS: [Routine; 5] = [
    Routine::Teams { quads: 4, rows: 2 },
    Routine::Teams { quads: 4, rows: 4 },
    Routine::Teams { quads: 4, rows: 8 },
    Routine::Teams { quads: 8, rows: 4 },
    Routine::Teams { quads: 16, rows: 2 },
];
const TENSOR_CORES: [Routine; 4] = [
    Routine::Tiles { rows: 32 },
    Routine::Tiles { rows: 64 },
    Routine::Cubek { planes: 4 },
    Routine::Cubek { planes: 8 },
];

pub fn attention(
    cx: &mut Context,
    [q, k, v]: [&View; 3],
    rest: &[View],
    params: &AttentionParams,
) -> Result<View> {
    // A model joins the heads next, which this order makes a view.
    let [batch, heads, queries] = [0, 1, 2].map(|dim| q.dims()[dim]);
    let out = cx.allocate(&[batch, queries, heads, v.dims()[3]], q.dtype)?.permute([0, 2, 1, 3]);
    let problem = Attention::new(cx, "attention", [q, k, v], rest, params, out)?;
    if problem.keys == 0 || k.dims()[0] == 0 {
        // No entry of a table can name a block then, and none can stand in for a wrong one.
        if let [.., Some(table)] = params.optional(rest) {
            index::in_range(cx, "attention", table, RangeSubject::Block, 0, k.dims()[0] as i64)?;
        }
        return elementwise::fill(cx, &problem.out, 0.into()).map(|()| problem.out);
    } else if teams::should_split_keys(&problem) {
        return teams::decode(cx, &problem).map(|()| problem.out);
    }
    let features = &cx.gpu.features;
    let (rivals, others) = if tiles::suits(features, &problem)
        && problem.work() >= LEAST_FOR_TENSOR_CORES
    {
        (
            &TENSOR_CORES[..if cx.gpu.tunes_widely() && suits_cubek(cx, &problem) { 4 } else { 2 }],
            &TEAMS[..1],
        )
    } else if problem.work() >= LEAST_TUNED {
        // The larger ones hold more than a GPU's registers do, which suits a CPU.
        (&TEAMS[..if features.speed == Speed::Software { 5 } else { 2 }], &[][..])
    } else {
        (&TEAMS[..1], &[][..])
    };
    choose(
        cx,
        || class(&problem, rivals.len()),
        rivals,
        others,
        |cx, routine| run(cx, routine, &problem),
    )?;
    Ok(problem.out)
}

fn class(problem: &Attention, rivals: usize) -> String {
    let Attention { q, k, v, params, .. } = problem;
    let sizes =
        [problem.batch * problem.heads, problem.queries, problem.keys].map(size_class).join(" ");
    let heads = format!("{} {} {} {}", q.dtype, k.dtype, q.dims()[3], v.dims()[3]);
    format!("attention {sizes} of {heads} causal={} among {rivals}", params.causal)
}

/// cubek's takes `f16`, a key head for each head, the usual scale, and no position, mask or window.
fn suits_cubek(cx: &Context, problem: &Attention) -> bool {
    let Attention { q, k, params, .. } = problem;
    let usual_scale = (q.dims()[3] as f64).sqrt().recip();
    let features = &cx.gpu.features;
    q.dtype == DType::F16
        && k.dims()[1] == problem.heads
        && (params.scale / usual_scale - 1.0).abs() < 1e-6
        && !(params.masked || params.positioned || params.paged)
        && (params.window.is_none() && params.softcap.is_none())
        && (!params.causal || problem.queries == problem.keys)
        // It works through the masked half too, and in one dispatch.
        && 2 * problem.work() / features.tensor_core_gain() <= features.quantum()
}

fn run(cx: &mut Context, routine: Routine, problem: &Attention) -> Result<()> {
    let num_planes = match routine {
        Routine::Teams { quads, rows } => return teams::prompt(cx, problem, quads, rows),
        Routine::Tiles { rows } => return tiles::attend(cx, problem, rows),
        Routine::Cubek { planes } => planes,
    };
    if !suits_cubek(cx, problem) {
        return Err(refusal("it has options that cubek lacks"));
    }
    let [q, k, v] = [&problem.q, &problem.k, &problem.v].map(|x| copy::packed(cx, x));
    let (q, k, v) = (q?, k?, v?);
    let out = cx.allocate(problem.out.dims(), q.dtype)?;
    let (query, key, value, target) = (q.binding()?, k.binding()?, v.binding()?, out.binding()?);
    let strategy = BlackboxAcceleratedStrategy { num_planes, seq_q: 1, seq_kv: 1 };
    let options = AttentionOptions {
        causal: problem.params.causal,
        accumulator_precision: Default::default(),
    };
    let kernel = format!("{routine:?} {}", class(problem, 0));
    cx.call_cubek(
        Call { kernel, out: &out, work: problem.work(), uses_tensor_cores: true },
        |client| {
            let mask = AttentionGlobalTypes::mask_dtype(client);
            let types = AttentionGlobalTypes::from_single_float_dtype(element(DType::F16), mask);
            let strategy = Strategy::BlackboxAccelerated(BlueprintStrategy::Inferred(strategy));
            launch_ref(strategy, client, query, key, value, None, target, &types, options)
        },
    )?;
    copy::assign(cx, &problem.out, &out)
}
