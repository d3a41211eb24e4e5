//! Burn's remote backend on the benchmark's workloads, over loopback.
//!
//! `burn-peer serve` prints its port. `burn-peer PORT WORKLOAD` prints lines of `row figure`.

use std::net::TcpListener;
use std::time::Instant;

use burn::remote::RemoteHost;
use burn::server::{RemoteServer, WebSocketTransport};
use burn::tensor::{Device, Distribution, Tensor, TensorData};

/// The median seconds of `runs` calls, after one to warm up.
fn median(runs: usize, mut work: impl FnMut()) -> f64 {
    let mut time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    let mut times: Vec<f64> = (0..=runs).map(&mut time).skip(1).collect();
    times.sort_by(f64::total_cmp);
    times[runs / 2]
}

fn last<const RANK: usize>(tensor: Tensor<RANK>) -> f32 {
    *tensor.into_data().as_slice::<f32>().expect("it is f32").last().expect("it is not empty")
}

fn measure(workload: &str, device: &Device) {
    match workload {
        "rtt" => {
            let x = Tensor::<1>::ones([16], device);
            println!("rtt {}", 1e6 * median(2000, || assert_eq!(last(x.clone() + 1.0), 2.0)));
        }
        "stream" => {
            let one = Tensor::<2>::ones([4, 4], device);
            let chain = || (0..100_000).fold(one.clone(), |x, _| x + one.clone());
            println!("stream {}", 100.0 / median(3, || assert_eq!(last(chain()), 100_001.0)));
        }
        "bulk" => {
            let mut unsent = vec![TensorData::new(vec![1.5f32; 16 << 20], [16 << 20]); 6];
            let mut sent = Tensor::<1>::ones([1], device);
            let up = median(5, || {
                sent = Tensor::from_data(unsent.pop().expect("one for each run"), device);
                device.sync().expect("the upload works");
            });
            let down = median(5, || assert_eq!(last(sent.clone()), 1.5));
            println!("bulk-up {}\nbulk-down {}", 64.0 / up, 64.0 / down);
        }
        "matmul" => {
            let [a, b] = [(); 2].map(|()| {
                Tensor::<2>::random([1024, 1024], Distribution::Normal(0.0, 1.0), device)
            });
            let seconds =
                median(15, || assert!(last(a.clone().matmul(b.clone()).sum()).is_finite()));
            println!("matmul {}", 2.0 * 1024f64.powi(3) / seconds / 1e9);
        }
        _ => {}
    }
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let runtime = tokio::runtime::Runtime::new().expect("a runtime starts");
    if arguments[1] == "serve" {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a port is free");
        println!("{}", listener.local_addr().expect("it is bound").port());
        let serving = RemoteServer::new([Device::flex()])
            .serve_async(WebSocketTransport::from_listener(listener));
        return runtime.block_on(serving).expect("the server runs");
    }
    let host = RemoteHost::websocket(&format!("ws://127.0.0.1:{}", arguments[1]));
    measure(&arguments[2], &Device::remote_options(&host).init().expect("the server answers"));
    std::process::exit(0);
}
