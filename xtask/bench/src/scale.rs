//! Workloads at ten times their usual size, each beside itself at that size.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use teletensor::{DType, Tensor};
use tensor_testkit::{Server, Transport, status_field};

use crate::rows::{GOAL, OURS, USUAL};
use crate::{Figures, Sides, median_seconds, ours};

pub fn measure(workload: &str) -> Result<Sides> {
    let work = match workload {
        "scale-stream" => stream,
        "scale-bulk" => bulk,
        "scale-tensors" => tensors,
        "scale-clients" => clients,
        _ => bail!("there is no workload {workload}"),
    };
    let [usual, large] = [1, 10].map(|times| work(&Server::start(Transport::Ws, &[]), times));
    let goals = vec![("memory".into(), 640.0), ("slowest".into(), 50.0)];
    Ok(vec![(USUAL, usual?), (OURS, large?), (GOAL, goals)])
}

fn stream(server: &Server, times: u32) -> Result<Figures> {
    let seconds = ours::stream(&server.connect(), times * 100_000)?;
    Ok(vec![("stream".into(), f64::from(times) * 100.0 / seconds)])
}

/// With the rates, how far one upload raises the server's peak of resident memory.
fn bulk(server: &Server, times: u32) -> Result<Figures> {
    let (device, bytes) = (server.connect(), (times as usize * 64) << 20);
    let peak = || status_field(server.pid(), "VmHWM").map(|bytes| bytes as f64 / 1048576.0);
    let before = peak();
    Tensor::from_vec(vec![1u8; bytes], [bytes], &device).and_then(|_held| device.sync())?;
    let memory = before.zip(peak()).map(|(before, after)| ("memory".into(), after - before));
    Ok(ours::bulk(&device, times * 64)?.into_iter().chain(memory).collect())
}

fn tensors(server: &Server, times: u32) -> Result<Figures> {
    let (device, count) = (server.connect(), times * 100_000);
    let seconds = median_seconds(3, || {
        let make = |value: u32| Tensor::full([4], value, DType::U32, &device);
        let live = (0..count).map(make).collect::<Result<Vec<_>, _>>()?;
        ensure!(live[live.len() - 1].to_vec::<u32>()? == [count - 1; 4]);
        drop(live);
        Ok(device.sync()?)
    })?;
    Ok(vec![("tensors".into(), f64::from(count) / 1e3 / seconds)])
}

/// The total rate, and the slowest client's as a percentage of the mean.
fn clients(server: &Server, times: u32) -> Result<Figures> {
    let (devices, start) =
        (Vec::from_iter((0..4 * times).map(|_| server.connect())), Instant::now());
    let rates = std::thread::scope(|scope| {
        let run = |device| {
            (0..5).try_for_each(|_| ours::chain(device, 100_000))?;
            Ok(500.0 / start.elapsed().as_secs_f64())
        };
        let threads = Vec::from_iter(devices.iter().map(|device| scope.spawn(move || run(device))));
        let joined =
            threads.into_iter().map(|thread| thread.join().ok().context("a client panicked")?);
        joined.collect::<Result<Vec<f64>>>()
    })?;
    let (slowest, count) = (rates.iter().copied().fold(f64::MAX, f64::min), rates.len() as f64);
    let mean = rates.iter().sum::<f64>() / count;
    Ok(vec![("clients".into(), slowest * count), ("slowest".into(), 100.0 * slowest / mean)])
}
