//! Where a program's time goes: to the client, the wire, or the kernels.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use serde_json::json;
use tensor_compute::{Span, Work};
use tensor_ir::printable;
use tensor_platform::Instant;
use tensor_router::Recorded;

use crate::{Device, Result};

const FOR_CLIENT: &str = "waiting for the client";
const FOR_WIRE: &str = "waiting for the wire";
/// How many costs of a device are displayed.
const SHOWN: usize = 8;

/// What [`Device::profile`] has recorded. It displays as a table of the largest costs.
#[derive(Debug)]
pub struct Profile(Vec<(String, Recorded)>);

impl Device {
    /// Runs `work`, and records what this session does meanwhile, from any thread.
    ///
    /// The device waits for each op, so it fuses none. The recording takes 12 MiB of a session's
    /// memory, and holds the first 524,288 ops, batches and transfers.
    pub fn profile<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Profile)> {
        let (output, recorded) = self.0.record(work)?;
        Ok((output, Profile(vec![(printable(&self.to_string()), recorded)])))
    }
}

impl Profile {
    /// Adds the profile of another device, on the same time line.
    pub fn join(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// What the devices' time went to, the largest first: each op by its name, `read`, `upload`,
    /// and `waiting for the client`, `waiting for the wire` and `waiting for another device`.
    pub fn costs(&self) -> Vec<(String, Duration)> {
        costs(self.0.iter().map(|(_, recorded)| recorded))
    }

    /// Writes a trace in Chrome's JSON format, which Perfetto opens.
    pub fn write_trace(&self, out: impl Write) -> io::Result<()> {
        let (mut out, mut separator) = (io::BufWriter::new(out), "");
        let first = self.0.iter().map(|(_, recorded)| recorded.zero).min();
        out.write_all(b"{\"traceEvents\":[")?;
        let mut emit = |event: serde_json::Value| {
            write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","))
        };
        for (pid, (device, recorded)) in (1..).zip(&self.0) {
            let offset = first.map_or(0, |first| nanos(recorded.zero - first));
            let micros = |at: u64| offset.saturating_add(at) as f64 / 1e3;
            emit(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": device}}))?;
            for (tid, name) in [(1, "client"), (2, "device")] {
                let args = json!({"name": name});
                emit(
                    json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args}),
                )?;
            }
            let mut names = Names::default();
            let queueing = (recorded.marks.batches.iter())
                .map(|times| (1, "queue ops".to_owned(), times.map(|at| since(recorded, at))));
            let working = done(recorded).map(|it| (2, names.of(it.work), [it.start, it.end]));
            for (tid, name, [start, end]) in queueing.chain(working) {
                let (ts, dur) = (micros(start), (end - start) as f64 / 1e3);
                emit(
                    json!({"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur}),
                )?;
            }
            // Messages overlap, so each is a slice of its own.
            for (id, (name, times)) in on_the_wire(recorded).enumerate() {
                for (phase, at) in ["b", "e"].into_iter().zip(times) {
                    let (id, ts) = (json!({"local": id}), micros(at));
                    emit(
                        json!({"ph": phase, "cat": "wire", "name": name, "id2": id, "pid": pid, "ts": ts}),
                    )?;
                }
            }
        }
        out.write_all(b"\n]}\n").and_then(|()| out.flush())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (device, recorded) in &self.0 {
            let costs = costs([recorded]);
            let total: Duration = costs.iter().map(|(_, time)| *time).sum();
            let full = recorded.spans.len() >= Span::LIMIT;
            writeln!(
                f,
                "{device}: {total:.1?}{}",
                if full { ", until the recording was full" } else { "" }
            )?;
            for (name, time) in costs.iter().take(SHOWN) {
                let share = 100.0 * time.div_duration_f64(total);
                writeln!(f, "{share:6.1}% {:>10}  {name}", format!("{time:.1?}"))?;
            }
        }
        Ok(())
    }
}

/// Looks each op's name up once.
#[derive(Default)]
struct Names(HashMap<u16, String>);

impl Names {
    fn of(&mut self, work: Work) -> String {
        match work {
            Work::Op(code) => self.0.entry(code).or_insert_with(|| work.name()).clone(),
            _ => work.name(),
        }
    }
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}

fn since(recorded: &Recorded, at: Instant) -> u64 {
    nanos(at.saturating_duration_since(recorded.zero))
}

/// The device's work, without the batches that only hold it.
fn done(recorded: &Recorded) -> impl Iterator<Item = &Span> {
    recorded.spans.iter().filter(|span| span.work != Work::Batch)
}

/// Each batch from its leaving until it began to run, and each read from its end until its answer.
fn on_the_wire(recorded: &Recorded) -> impl Iterator<Item = (&'static str, [u64; 2])> {
    let runs = recorded.spans.iter().filter(|span| span.work == Work::Batch);
    let out = recorded.marks.batches.iter().zip(runs).map(|([_, sent], run)| {
        ("wire: batch", [since(recorded, *sent).min(run.start), run.start])
    });
    let mut spans = recorded.spans.iter();
    let back = recorded.marks.reads.iter().filter_map(move |&(id, answered)| {
        let read = spans.find(|span| span.work == Work::Read(id))?;
        Some(("wire: answer", [read.end, since(recorded, answered?).max(read.end)]))
    });
    out.chain(back)
}

fn costs<'a>(all: impl IntoIterator<Item = &'a Recorded>) -> Vec<(String, Duration)> {
    let (mut totals, mut names) = (HashMap::<String, u64>::new(), Names::default());
    for recorded in all {
        let mut add = |name: String, time: u64| {
            let total = totals.entry(name).or_default();
            *total = total.saturating_add(time);
        };
        done(recorded).for_each(|span| add(names.of(span.work), span.end - span.start));

        // An idle device waits for the wire while a message is on it, and else for the client.
        let mut edges = Vec::new();
        let busy = recorded.spans.iter().map(|span| (0, [span.start, span.end]));
        for (kind, [start, end]) in busy.chain(on_the_wire(recorded).map(|(_, it)| (1, it))) {
            edges.extend([(start, kind, 1), (end, kind, -1)]);
        }
        if recorded.spans.len() < Span::LIMIT {
            edges.push((since(recorded, recorded.end), 0, 0));
        }
        edges.sort_unstable();
        let (mut open, mut before, mut idle) = ([0; 2], 0, [0; 2]);
        for (at, kind, change) in edges {
            if open[0] == 0 {
                idle[usize::from(open[1] > 0)] += at - before;
            }
            (before, open[kind]) = (at, open[kind] + change);
        }
        [FOR_CLIENT, FOR_WIRE]
            .into_iter()
            .zip(idle)
            .for_each(|(name, time)| add(name.into(), time));
    }
    let costs = totals.into_iter().map(|(name, time)| (name, Duration::from_nanos(time)));
    let mut costs: Vec<_> = costs.filter(|(_, time)| !time.is_zero()).collect();
    costs.sort_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    costs
}
