//! Burn's remote backend on the benchmark's workloads, over loopback.
//!
//! `burn-peer serve ws|iroh cpu|wgpu` prints its port. `burn-peer PORT ws|iroh WORKLOAD` prints
//! lines of `row figure`.

#[path = "../../../bench/src/gpu/problem.rs"]
mod problem;

use std::net::TcpListener;
use std::time::Instant;

use burn::remote::{IrohHost, RemoteHost};
use burn::server::{BURN_REMOTE_ALPN, RemoteServer, WebSocketTransport};
use burn::tensor::activation::relu;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{DType, Device, Distribution, Tensor, TensorData};
use iroh::endpoint::{PortmapperConfig, presets};
use iroh::{Endpoint, EndpointAddr, SecretKey};

use crate::problem::{Op, Problem};

const SERVER_KEY: [u8; 32] = [1; 32];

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

fn gflops(problem: &Problem, device: &Device) -> f64 {
    let shape = problem.matrix_shape();
    let operand = |index: usize| -> Tensor<2> {
        let values = Tensor::<2>::from_data(TensorData::new(problem.operand(index), shape), device);
        if problem.is_f16 { values.cast(DType::F16) } else { values }
    };
    let compute: Box<dyn Fn() -> Tensor<2>> = match problem.op {
        Op::Matmul { .. } => {
            let [a, b] = [0, 1].map(operand);
            Box::new(move || a.clone().matmul(b.clone()))
        }
        Op::Attention { heads, positions, head_size } => {
            let [query, key, value]: [Tensor<4>; 3] =
                [0, 1, 2].map(|index| operand(index).reshape([1, heads, positions, head_size]));
            let options = AttentionModuleOptions { is_causal: true, ..Default::default() };
            Box::new(move || {
                attention(query.clone(), key.clone(), value.clone(), None, None, options)
                    .reshape(shape)
            })
        }
    };
    let run = |row: usize| -> Result<Vec<f32>, problem::Error> {
        let output = || -> Tensor<2> { compute().narrow(0usize, row, 1).cast(DType::F32) };
        let total = (1..problem.calls).fold(output(), |total, _| total + output());
        Ok(total.into_data().as_slice::<f32>().expect("it is f32").to_vec())
    };
    problem.gflops(run).expect("the results are right")
}

fn measure(workload: &str, device: &Device) {
    match workload {
        "rtt" => {
            let x = Tensor::<1>::ones([16], device);
            println!("rtt {}", 1e6 * median(2000, || assert_eq!(last(x.clone() + 1.0), 2.0)));
        }
        "stream" | "gpu-stream" => {
            let one = Tensor::<2>::ones([4, 4], device);
            let chain = || (0..100_000).fold(one.clone(), |x, _| x + one.clone());
            println!("{workload} {}", 100.0 / median(3, || assert_eq!(last(chain()), 100_001.0)));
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
        "train" => {
            let device = device.clone().autodiff();
            let random = |rows, deviation| {
                Tensor::<2>::random([rows, 64], Distribution::Normal(0.0, deviation), &device)
            };
            let (input, wanted) = (random(32, 1.0), random(32, 1.0));
            let mut layers = [(); 8].map(|()| random(64, 0.1).require_grad());
            let step = || {
                let layer = |x: Tensor<2>, weight: &Tensor<2>| relu(x.matmul(weight.clone()));
                let miss = layers.iter().fold(input.clone(), layer) - wanted.clone();
                let loss = miss.clone().mul(miss).mean();
                let gradients = loss.backward();
                layers = layers.each_ref().map(|weight| {
                    let descent = weight.grad(&gradients).expect("it takes part") * 0.01;
                    Tensor::from_inner(weight.clone().inner() - descent).require_grad()
                });
                assert!(last(loss).is_finite());
            };
            println!("train {}", 1e6 * median(300, step));
        }
        // On a real GPU these rows are compared with PyTorch.
        "gpu-matmul" | "gpu-attention" => {
            for problem in Problem::all(workload, true) {
                println!("{} {}", problem.name, gflops(&problem, device));
            }
        }
        _ => {}
    }
}

/// An endpoint that touches nothing but loopback.
async fn endpoint(key: SecretKey) -> Endpoint {
    let builder = Endpoint::builder(presets::Minimal).clear_ip_transports().secret_key(key);
    let builder = builder.bind_addr("127.0.0.1:0").expect("it is an address");
    builder.portmapper_config(PortmapperConfig::Disabled).bind().await.expect("a port is free")
}

async fn serve(server: RemoteServer, over_iroh: bool) {
    if over_iroh {
        let endpoint = endpoint(SecretKey::from_bytes(&SERVER_KEY)).await;
        let (port, protocol) =
            (endpoint.bound_sockets()[0].port(), server.into_protocol(&endpoint));
        let router = iroh::protocol::Router::builder(endpoint);
        let _router = router.accept(BURN_REMOTE_ALPN, protocol.expect("it starts")).spawn();
        println!("{port}");
        return std::future::pending().await;
    }
    let listener = TcpListener::bind("127.0.0.1:0").expect("a port is free");
    println!("{}", listener.local_addr().expect("it is bound").port());
    server.serve_async(WebSocketTransport::from_listener(listener)).await.expect("the server runs");
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let runtime = tokio::runtime::Runtime::new().expect("a runtime starts");
    let over_iroh = arguments[2] == "iroh";
    if arguments[1] == "serve" {
        let on_cpu = arguments[3] == "cpu";
        let device = if on_cpu { Device::flex() } else { Device::wgpu(Default::default()) };
        return runtime.block_on(serve(RemoteServer::new([device]), over_iroh));
    }
    let address = format!("127.0.0.1:{}", arguments[1]);
    let host = if over_iroh {
        let server = EndpointAddr::new(SecretKey::from_bytes(&SERVER_KEY).public());
        let server = IrohHost::new(server.with_ip_addr(address.parse().expect("it is a port")));
        RemoteHost::iroh(server.with_endpoint(runtime.block_on(endpoint(SecretKey::generate()))))
    } else {
        RemoteHost::websocket(&format!("ws://{address}"))
    };
    measure(&arguments[3], &Device::remote_options(&host).init().expect("the server answers"));
    std::process::exit(0);
}
