//! `teletensor status`.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use teletensor::ServerStatus;

use crate::devices;
use crate::table::{self, bytes};

/// Throughput is the difference between two readings this far apart.
const INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Arguments {
    /// The server's device string
    #[arg(value_name = "SPEC", env = "TELETENSOR_DEVICE", default_value = crate::client::USUAL_SERVER)]
    server: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    tokens: crate::client::Tokens,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let server = arguments.tokens.options(&arguments.server)?;
    let before = server.host().status()?;
    std::thread::sleep(INTERVAL);
    let now = server.host().status()?;
    let seconds = (now.uptime_seconds - before.uptime_seconds).max(INTERVAL.as_secs_f64());
    let rate = |count: fn(&ServerStatus) -> u64| {
        (count(&now).saturating_sub(count(&before)) as f64 / seconds) as u64
    };
    let (ops, received, sent) =
        (rate(|s| s.ops), rate(|s| s.bytes_received), rate(|s| s.bytes_sent));

    if arguments.json {
        let mut object = serde_json::to_value(&now)?;
        object["ops_per_s"] = ops.into();
        object["bytes_received_per_s"] = received.into();
        object["bytes_sent_per_s"] = sent.into();
        return Ok(writeln!(out, "{object}")?);
    }
    writeln!(out, "server      teletensor {}, up {:.0} s", now.version, now.uptime_seconds)?;
    writeln!(out, "sessions    {}", now.sessions)?;
    writeln!(out, "memory      {}", bytes(now.memory_used_bytes))?;
    if now.store_limit_bytes > 0 {
        writeln!(
            out,
            "store       {} of {}",
            bytes(now.store_used_bytes),
            bytes(now.store_limit_bytes)
        )?;
    }
    writeln!(out, "throughput  {ops} ops/s, {}/s in, {}/s out", bytes(received), bytes(sent))?;
    writeln!(
        out,
        "total       {} ops, {} in, {} out\n",
        now.ops,
        bytes(now.bytes_received),
        bytes(now.bytes_sent)
    )?;
    devices::write_remote(out, &server, &now.devices)?;
    if !now.session_list.is_empty() {
        let rows = now.session_list.iter().map(|it| {
            let or_dash = |text: &str| if text.is_empty() { "-".into() } else { text.to_owned() };
            [
                it.id.to_string(),
                or_dash(&it.token_name),
                or_dash(&it.label),
                it.device_index.to_string(),
                if it.connected { it.peer.clone() } else { "link down".into() },
                bytes(it.memory_used_bytes),
                format!("{:.1} s", it.device_seconds),
                format!("{:.0} s", it.idle_seconds),
                format!("{:.0} s", it.age_seconds),
                it.ops.to_string(),
                bytes(it.bytes_received),
                bytes(it.bytes_sent),
            ]
        });
        writeln!(out)?;
        table::write(
            out,
            [
                "SESSION",
                "TOKEN",
                "LABEL",
                "DEVICE",
                "PEER",
                "MEMORY",
                "DEVICE TIME",
                "IDLE",
                "AGE",
                "OPS",
                "IN",
                "OUT",
            ],
            rows,
        )?;
    }
    Ok(())
}
