//! What the machine itself can do: bare TCP on loopback, and two threads reading memory.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;
use tensor_testkit::DelayProxy;

use crate::{Figures, median_seconds, ours};

pub fn measure(workload: &str) -> Result<Figures> {
    Ok(match workload {
        "rtt" => vec![("rtt".into(), 1e6 * exchange(64, 5000, false)?)],
        "bulk" => {
            let rate = 64.0 / exchange(64 << 20, 5, false)?;
            vec![("bulk-up".into(), rate), ("bulk-down".into(), rate)]
        }
        "decode" | "decode-q8_0" | "decode-q4_0" => {
            let weights =
                language_model::locate(ours::MODEL)?.join("model.safetensors").metadata()?.len();
            // 32 values take 64 bytes as they are stored.
            let format = workload.strip_prefix("decode-").map(str::parse).transpose()?;
            let bytes =
                weights as usize / 64 * format.map_or(64, teletensor::Quantization::block_bytes);
            vec![(workload.into(), 1.0 / scan(bytes)?)]
        }
        _ => Vec::new(),
    })
}

/// The MiB in a second that the long link's proxy carries of bare TCP.
pub fn far_stream() -> Result<f64> {
    Ok(64.0 / exchange(64 << 20, 5, true)?)
}

/// The seconds to send `bytes` and get one back.
fn exchange(bytes: usize, runs: usize, is_far: bool) -> Result<f64> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut address = listener.local_addr()?;
    if is_far {
        address = DelayProxy::start(&address.to_string(), crate::far::ROUND_TRIP)?.address;
    }
    let (mut near, mut far) = (TcpStream::connect(address)?, listener.accept()?.0);
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let (message, mut received) = (vec![1; bytes], vec![1; bytes]);
    std::thread::spawn(move || {
        while far.read_exact(&mut received).and_then(|()| far.write_all(&[1])).is_ok() {}
    });
    median_seconds(runs, || {
        Ok(near.write_all(&message).and_then(|()| near.read_exact(&mut [0]))?)
    })
}

/// The seconds for two threads to read `bytes` of memory between them, each in four streams.
fn scan(bytes: usize) -> Result<f64> {
    let words = vec![1u64; bytes / 8];
    let sum = |half: &[u64]| {
        let (lines, _) = half.as_chunks::<8>();
        let quarter = lines.len() / 4;
        std::hint::black_box(
            (0..quarter)
                .map(|i| (0..4).map(|part| lines[part * quarter + i][0]).sum::<u64>())
                .sum::<u64>(),
        );
    };
    median_seconds(7, || {
        std::thread::scope(|scope| {
            words.chunks(words.len().div_ceil(2)).for_each(|half| drop(scope.spawn(|| sum(half))))
        });
        Ok(())
    })
}
