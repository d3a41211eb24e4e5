//! `teletensor doctor`.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::Result;
use teletensor::{Device, LinkPath, Tensor};

use crate::table::bytes;

/// How long a relayed link gets to find a direct path.
const PATH_WAIT: Duration = Duration::from_secs(3);
/// A measurement ends once it has taken this long, or has reached its largest size.
const ENOUGH: Duration = Duration::from_millis(500);
const LARGEST: u64 = 64 << 20;
/// What a QUIC stream has in flight at most; a session's own window is larger.
const WINDOW: f64 = (16 << 20) as f64;

#[derive(clap::Args)]
pub struct Arguments {
    /// The server's device string
    #[arg(value_name = "SPEC", env = "TELETENSOR_DEVICE", default_value = crate::client::USUAL_SERVER)]
    server: String,
    #[command(flatten)]
    tokens: crate::client::Tokens,
}

/// What was measured. The rates are bytes a second.
struct Measurements {
    path: Option<LinkPath>,
    round_trip: Duration,
    up: f64,
    down: f64,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let device =
        arguments.tokens.options(&arguments.server)?.timeout(Duration::from_secs(60)).init()?;
    let start = Instant::now();
    while matches!(device.link_path()?, None | Some(LinkPath::Relayed(_)))
        && start.elapsed() < PATH_WAIT
    {
        std::thread::sleep(Duration::from_millis(50));
    }
    let round_trip = round_trip(&device)?;
    let (up, down) = bandwidth(&device, round_trip)?;
    let measurements = Measurements { path: device.link_path()?, round_trip, up, down };

    writeln!(out, "device      {}", device.name()?)?;
    match &measurements.path {
        Some(LinkPath::Direct(address)) => writeln!(out, "path        direct, to {address}")?,
        Some(LinkPath::Relayed(url)) => writeln!(out, "path        relayed, through {url}")?,
        Some(LinkPath::Proxied(proxy)) => writeln!(out, "path        through the proxy {proxy}")?,
        _ => writeln!(out, "path        unknown")?,
    }
    writeln!(out, "round trip  {round_trip:.2?}")?;
    writeln!(out, "upload      {}/s\ndownload    {}/s", bytes(up as u64), bytes(down as u64))?;
    Ok(writeln!(out, "\n{}", measurements.diagnosis())?)
}

fn timed<T>(work: impl FnOnce() -> teletensor::Result<T>) -> Result<(T, Duration)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed()))
}

fn round_trip(device: &Device) -> Result<Duration> {
    let mut times = Vec::new();
    while times.len() < 5 || (times.len() < 200 && times.iter().sum::<Duration>() < ENOUGH) {
        times.push(timed(|| device.sync())?.1);
    }
    times.sort();
    Ok(times[times.len() / 2])
}

/// Sends and reads ever larger tensors, so that a slow link is not kept busy for long.
fn bandwidth(device: &Device, round_trip: Duration) -> Result<(f64, f64)> {
    let largest = LARGEST.min(device.memory()?.available() / 2);
    let mut size = largest.min(64 << 10);
    loop {
        let payload = vec![1u8; size as usize];
        let (sent, up) = timed(|| {
            Tensor::from_vec(payload, [size as usize], device)
                .and_then(|it| device.sync().map(|()| it))
        })?;
        let (_, down) = timed(|| sent.to_vec::<u8>())?;
        // The last byte's way there and the answer's way back are no part of the rate.
        let [up, down] = [up, down].map(|time| time.saturating_sub(round_trip).max(time / 8));
        if size == largest || up.max(down) >= ENOUGH {
            return Ok((size as f64 / up.as_secs_f64(), size as f64 / down.as_secs_f64()));
        }
        size = largest.min(4 * size);
    }
}

impl Measurements {
    fn diagnosis(&self) -> String {
        let (trip, gibibyte) = (self.round_trip.as_secs_f64(), (1u64 << 30) as f64 / self.up);
        let load =
            format!("a GiB of weights loads in {gibibyte:.*} s", usize::from(gibibyte < 10.0));
        if let Some(LinkPath::Relayed(_)) = self.path {
            format!(
                "The relay limits this link: no direct path was found, so let UDP through to the server; {load}."
            )
        } else if self.up * 3.0 < self.down && gibibyte > 10.0 {
            format!(
                "The uplink limits this link: {load}, so send weights once and keep them on the device."
            )
        } else if self.up.max(self.down) * trip > 0.7 * WINDOW {
            format!(
                "The round trip limits this link, with the bytes that may be in flight during one; {load}."
            )
        } else if trip > 0.005 {
            let reads = 1.0 / trip;
            format!(
                "The round trip limits this link to {reads:.0} blocking reads a second, so queue reads with to_vec_async; {load}."
            )
        } else if gibibyte > 2.0 {
            format!(
                "Bandwidth limits this link, the network's or what the CPUs can encrypt: {load}."
            )
        } else {
            format!("Only the two machines' own speed limits this link: {load}.")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_diagnosis_names_what_the_figures_point_to() {
        let cases = [
            (0, 2e9, 2e9, "own speed"),
            (1, 1e8, 1e8, "Bandwidth"),
            (20, 2e6, 3e7, "uplink"),
            (50, 1e7, 1e7, "20 blocking reads"),
            (100, 1.6e8, 1.6e8, "in flight"),
        ];
        for (millis, up, down, words) in cases {
            let diagnosis =
                Measurements { path: None, round_trip: Duration::from_millis(millis), up, down }
                    .diagnosis();
            assert!(diagnosis.contains(words), "{diagnosis}");
        }
    }
}
