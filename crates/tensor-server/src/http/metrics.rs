//! A server's status in Prometheus's text format.

use std::collections::BTreeMap;

use tensor_protocol::{DeviceStatus, ServerStatus, SessionStatus};

/// The labels of a sample, and its value.
type Sample = (String, f64);

pub fn text(status: &ServerStatus) -> String {
    let one = |value: u64| vec![(String::new(), value as f64)];
    let devices = |value: fn(&DeviceStatus) -> u64| -> Vec<Sample> {
        let sample = |(index, it): (usize, &DeviceStatus)| {
            (labels(&[("device", &index.to_string()), ("name", &it.name)]), value(it) as f64)
        };
        status.devices.iter().enumerate().map(sample).collect()
    };
    // Sessions come and go without end, so they are grouped by token and have no series of their own.
    let tokens = |fold: fn(u64, &SessionStatus) -> u64| -> Vec<Sample> {
        let mut totals = BTreeMap::new();
        for it in &status.session_list {
            let total = totals.entry(labels(&[("token", &it.token_name)])).or_default();
            *total = fold(*total, it);
        }
        totals.into_iter().map(|(labels, total)| (labels, total as f64)).collect()
    };
    // A sum over the sessions would count shared weights once for each.
    let token_memory = tokens(|_, it| it.token_memory_used_bytes);
    let release = vec![(labels(&[("version", &status.version)]), 1.0)];
    let uptime = vec![(String::new(), status.uptime_seconds)];
    [
        ("build_info", "The server's release.", release),
        ("uptime_seconds", "How long the server has run.", uptime),
        ("draining", "Whether it is shutting down.", one(status.draining.into())),
        ("sessions", "Open sessions.", one(status.sessions)),
        ("server_links", "Links from other servers.", one(status.server_links)),
        ("ops_total", "Ops received.", one(status.ops)),
        ("received_bytes_total", "Bytes received in sessions.", one(status.bytes_received)),
        ("sent_bytes_total", "Bytes sent in sessions.", one(status.bytes_sent)),
        ("errors_total", "Failed reads, syncs and sessions, and refusals.", one(status.errors)),
        ("store_used_bytes", "Bytes in the weight store.", one(status.store_used_bytes)),
        ("store_limit_bytes", "Bytes that the store may take.", one(status.store_limit_bytes)),
        ("memory_used_bytes", "Bytes that tensors hold.", devices(|it| it.memory_used_bytes)),
        ("memory_limit_bytes", "Bytes that they may hold.", devices(|it| it.memory_limit_bytes)),
        ("token_sessions", "A token's open sessions.", tokens(|count, _| count + 1)),
        ("token_memory_used_bytes", "Bytes that they hold.", token_memory),
    ]
    .map(|(name, help, samples)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let line = |(labels, value)| format!("teletensor_{name}{labels} {value}\n");
        let lines = String::from_iter(samples.into_iter().map(line));
        format!("# HELP teletensor_{name} {help}\n# TYPE teletensor_{name} {kind}\n{lines}")
    })
    .concat()
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let pairs = pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value)));
    format!("{{{}}}", Vec::from_iter(pairs).join(","))
}
