//! The workloads over a long link, each beside itself without the delay.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use teletensor::Device;
use teletensor::models::unstable::{self, Checkpoint, Generation, Model};
use teletensor::nn::Optimizer;
use tensor_testkit::{Server, Transport};

use crate::hub::locate;
use crate::machine::{each_way, link};
use crate::rows::{GOAL, LIMIT, NEAR, OURS};
use crate::{Figures, Sides, median, median_seconds, ours};

pub const ROUND_TRIP: Duration = Duration::from_millis(50);

pub fn measure(workload: &str, transport: Transport) -> Result<Sides> {
    let count = if workload == "far-split" { 2 } else { 1 };
    let servers: Vec<_> = (0..count).map(|_| Server::start(transport, &[])).collect();
    let run = |work: fn(&[Device]) -> Result<Figures>, delay| {
        let connect = |server: &Server| server.connect_far(delay);
        work(&servers.iter().map(connect).collect::<Result<Vec<_>>>()?)
    };
    let work = match workload {
        "far-decode" | "far-split" => decode,
        "far-train" => train,
        "far-bulk" => {
            let ours = run(|devices| ours::bulk(&devices[0], 64), ROUND_TRIP)?;
            let bare = link::bulk_rate(transport, Some(ROUND_TRIP))?;
            let goal = (0.8 * bare).min(100.0);
            return Ok(vec![(OURS, ours), (GOAL, each_way(goal)), (LIMIT, each_way(bare))]);
        }
        _ => bail!("there is no workload {workload}"),
    };
    let near = work(&servers.iter().map(Server::connect).collect::<Vec<_>>())?;
    Ok(vec![(OURS, run(work, ROUND_TRIP)?), (NEAR, near), (GOAL, vec![("step".into(), 512.0)])])
}

fn decode(devices: &[Device]) -> Result<Figures> {
    let checkpoint = Checkpoint::open(&locate(ours::MODEL)?)?;
    let greedy = ours::greedy(&[100], 256);
    let placements = unstable::split(&checkpoint, &greedy, devices, &[1.0; 2][..devices.len()])?;
    let model = ours::checked(checkpoint.load_split(&placements)?)?;
    if devices.len() > 1 {
        return Ok(vec![("split".into(), rate(&model, greedy)?)]);
    }
    let sent = || devices[0].stats().map(|stats| stats.bytes_sent as f64);
    let (before, sampled) = (sent()?, rate(&model, Generation { temperature: 0.8, ..greedy })?);
    let step = (sent()? - before) / (3.0 * 256.0);
    Ok(vec![
        ("greedy".into(), rate(&model, greedy)?),
        ("sampled".into(), sampled),
        ("step".into(), step),
    ])
}

/// Tokens in a second, from the call to the last.
fn rate(model: &Model, generation: Generation) -> Result<f64> {
    // The first greedy text, near or far and split or not, is what every later one must be.
    static GREEDY: OnceLock<Vec<u32>> = OnceLock::new();
    let run = |_| {
        let generated = generation.run(model, |_| Ok(()))?;
        let (tokens, is_drawn) = (&generated.tokens, generation.temperature > 0.0);
        ensure!(
            tokens.len() == 256 && (is_drawn || tokens == GREEDY.get_or_init(|| tokens.clone()))
        );
        Ok(256.0 / (generated.prefill + generated.decode).as_secs_f64())
    };
    (0..3).map(run).collect::<Result<_>>().map(median)
}

/// The steps' losses are read once all are queued.
fn train(devices: &[Device]) -> Result<Figures> {
    let (mut optimizer, loss) = ours::small_network(&devices[0])?;
    let mut losses = Vec::<f32>::new();
    let seconds = median_seconds(3, || {
        let step = |_| {
            let loss = loss()?;
            loss.backward().and(optimizer.step()).map(|()| loss.to_vec_async::<f32>())
        };
        let reads = (0..2000).map(step).collect::<teletensor::Result<Vec<_>>>()?;
        reads.into_iter().try_for_each(|read| read.wait().map(|loss| losses.extend(loss)))?;
        Ok(())
    })?;
    ensure!(losses.last() < losses.first(), "the loss did not fall");
    Ok(vec![("train".into(), 1e6 * seconds / 2000.0)])
}
