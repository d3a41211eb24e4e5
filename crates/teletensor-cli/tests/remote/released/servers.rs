//! That release's samples on servers and sessions. One that names a port or reads a variable runs
//! in a process and a network of its own.

use std::fs::File;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use teletensor::nn::*;
use teletensor::*;
use tensor_testkit::{Server, Transport, clean_command, eventually};

use super::{Outcome, served};
use crate::own_network::is_in_own_network;
use crate::{assert_fails, assert_works, block_on};

const TWO_DEVICES_ON_3000: [&str; 6] =
    ["--listen", "127.0.0.1:3000", "--device", "cpu", "--device", "cpu"];

mod readme {
    // From README.md:
    use teletensor::{Device, Result, Tensor};

    fn main() -> Result<()> {
        let device = Device::from_env()?; // cpu, or TELETENSOR_DEVICE=ws://gpu-box:3000
        let x = Tensor::from_vec(vec![1f32, 2., 3., 4.], [2, 2], &device)?;
        println!("{}", x.matmul(&x)?.add(&x)?.relu()?);
        Ok(())
    }
    // End.

    #[test]
    #[ignore = "a helper process, and no test by itself"]
    fn first_program() -> Result<()> {
        main()
    }
}

#[test]
fn the_first_program_prints_the_same_here_and_on_a_server() -> Outcome {
    let server = Server::start(Transport::Ws, &[]);
    for device in [None, Some(&server.spec)] {
        let mut command = clean_command(std::env::current_exe()?);
        command.args(["--ignored", "--nocapture", "readme::first_program"]);
        let output = command.envs(device.map(|it| ("TELETENSOR_DEVICE", it))).output()?;
        let said = String::from_utf8(output.stdout)?;
        assert!(output.status.success() && said.contains("[[ 8. 12.]\n [18. 26.]]"), "{said}");
    }
    assert!(server.status().ops > 0);
    Ok(())
}

#[test]
fn a_client_that_never_blocks() -> Outcome {
    let token = "secret";
    let server = Server::with_token(Transport::Ws, token, &[]);
    let spec = server.spec.as_str();
    block_on(async {
        // From docs/browser.md:
        let device = spec.parse::<RemoteOptions>()?.credential(token).init_async().await?;
        let x = Tensor::ones([2, 2], DType::F32, &device)?;
        let values: Vec<f32> = x.matmul(&x)?.to_vec_async().await?;
        // End.
        assert_eq!(values, [2.; 4]);
        Ok(())
    })
}

#[test]
fn a_longer_grace_period() -> Outcome {
    let server = Server::start(Transport::Ws, &[]);
    let host = server.host();

    // From docs/faults.md:
    let device = Device::remote_options(&host).grace(Duration::from_secs(900)).init()?;
    // End.

    assert_works(&device);
    Ok(())
}

#[test]
fn a_watch_sees_the_server_drain() -> Outcome {
    static IS_SAVED: AtomicBool = AtomicBool::new(false);
    fn save_before(deadline: Instant) -> Result<()> {
        IS_SAVED.store(Instant::now() < deadline, Ordering::SeqCst);
        Ok(())
    }
    #[rustfmt::skip]
    async fn sample(device: &Device) -> Outcome {
        // From docs/faults.md:
        let Some(mut watch) = device.watch_connection()? else { return Ok(()) };   // none for a local device
        match watch.changed().await {                                             // or watch.wait(timeout)
            ConnectionState::Reconnecting { cause, .. } => eprintln!("{cause}"),
            ConnectionState::Draining { deadline, .. } => save_before(deadline)?,
            ConnectionState::Ended(error) => return Err(error.into()),
            _ => {}
        }
        // End.
        Ok(())
    }
    block_on(sample(&Device::cpu()))?;

    let server = Server::start(Transport::Ws, &["--drain", "10min"]);
    let device = server.connect();
    let mut watching = Box::pin(sample(&device));
    assert!(watching.as_mut().now_or_never().is_none());
    server.signal("TERM");
    block_on(watching)?;
    assert!(IS_SAVED.load(Ordering::SeqCst));
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_profile() -> Outcome {
    fn step(model: &Linear) -> Result<Tensor> {
        let device = model.named_parameters()[0].1.value().device();
        model.forward(&Tensor::ones([3, 4], DType::F32, &device)?)?.sum()
    }
    // The working folder is the whole process's.
    if !crate::is_alone_on_linux() {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    std::env::set_current_dir(&folder)?;
    let (_server, device) = served();
    let weight = Parameter::new(&Tensor::ones([2, 4], DType::F32, &device)?)?;
    let model = Linear::from_parameters(weight, None)?;

    // From docs/performance.md:
    let (loss, profile) = device.profile(|| step(&model))?;
    println!("{profile}");                               // the largest costs
    profile.write_trace(File::create("trace.json")?)?;   // Chrome's JSON format, for Perfetto
    // End.

    assert_eq!(loss?.item::<f32>()?, 24.);
    let trace: serde_json::Value = serde_json::from_reader(File::open("trace.json")?)?;
    assert!(trace["traceEvents"].as_array().unwrap().iter().any(|it| it["name"] == "sum"));
    Ok(())
}

#[test]
#[rustfmt::skip]
fn connecting_to_a_host() -> Outcome {
    if !is_in_own_network("", &[]) {
        return Ok(());
    }
    let _server = Server::with_token(Transport::Ws, "secret", &TWO_DEVICES_ON_3000);

    // From docs/remote-devices.md:
    let host = RemoteHost::websocket("ws://127.0.0.1:3000").with_credential("secret");
    let device = Device::remote_options(&host).device_index(0).init()?;   // or .init_async().await?
    let all = host.devices()?;                                            // or .devices_async().await?
    // End.

    assert_works(&device);
    assert_eq!(all.len(), 2);
    assert_works(&all[1]);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_custom_op() -> Outcome {
    fn rule(inputs: &[TensorSpec], width: usize) -> Result<Vec<TensorSpec>> {
        Ok(vec![TensorSpec::new([inputs[0].shape()[0] + 1 - width], DType::F32)])
    }
    fn handler(device: &Device, inputs: &[Tensor], width: usize) -> Result<Vec<Tensor>> {
        let median = |window: &[f32]| *window.to_vec().select_nth_unstable_by(width / 2, f32::total_cmp).1;
        let medians = Vec::from_iter(inputs[0].to_vec::<f32>()?.windows(width).map(median));
        Ok(vec![Tensor::from_slice(&medians, [medians.len()], device)?])
    }

    // From docs/remote-devices.md:
    let server = RemoteServer::new([Device::cpu()]).with_custom_op(CustomOp::new("median", rule, handler));
    // End.

    let server = server.with_websocket("127.0.0.1:0").start()?;
    let device: Device = server.device_strings()[0].parse()?;
    let x = Tensor::from_vec(vec![1f32, 2., 90., 4., 5.], [5], &device)?;
    let expected = TensorSpec::new([3], DType::F32);

    // From the same sample:
    let outputs = CustomOpClient::new(&device).call("median", &[&x], &3usize, &[expected])?;
    // End.

    assert_eq!(outputs[0].to_vec::<f32>()?, [2., 4., 5.]);
    Ok(())
}

#[test]
fn a_server_in_ones_own_program() -> Outcome {
    #[rustfmt::skip]
    fn sample(token: &str) -> Result<()> {
        // From docs/running-a-server.md:
        let server = RemoteServer::new([Device::cpu()])
            .with_websocket("0.0.0.0:3000")
            .with_authorizer(TokenAuthorizer::new(token));
        server.serve()?;   // or serve_async(), or start() to run it in the background
        // End.
        Ok(())
    }
    let home = tempfile::tempdir()?;
    if !is_in_own_network("", &[("TELETENSOR_HOME", home.path().to_str().unwrap())]) {
        return Ok(());
    }
    let serving = std::thread::spawn(|| sample("secret"));
    eventually("it listens", || TcpStream::connect("127.0.0.1:3000").is_ok());
    // Beyond loopback it speaks TLS, as the changelog tells its clients.
    let spec = format!("wss://127.0.0.1:3000?pin={}", TlsCertificate::in_home()?.pin());
    let options: RemoteOptions = spec.parse()?;
    assert_fails(options.clone().credential("another").init(), "did not let this client in");
    assert_works(&options.credential("secret").init()?);

    let interrupt = format!("kill -INT {}", std::process::id());
    assert!(clean_command("sh").args(["-c", &interrupt]).status()?.success());
    Ok(serving.join().unwrap()?)
}

#[test]
#[rustfmt::skip]
fn named_workers() -> Outcome {
    if !is_in_own_network("", &[("TELETENSOR_WORKERS", "left=ws://127.0.0.1:3000")]) {
        return Ok(());
    }
    let _server = Server::start(Transport::Ws, &TWO_DEVICES_ON_3000);
    let x = Tensor::from_vec(vec![-1f32, 2.], [2], &Device::cpu())?;

    // From docs/several-servers.md:
    let mut options = RpcOptions::default();
    options.set_device_map("left", [("cpu", "1")])?;
    let workers = Workers::init(&options)?;

    let y = workers.send(&x, "left")?.relu()?;   // on device 1 of left
    let back = workers.receive(&y)?;             // on this machine's cpu, by the inverse map
    // End.

    assert_eq!(y.device(), workers.device("left", "1")?);
    assert_eq!(back.device(), Device::cpu());
    assert_eq!(back.to_vec::<f32>()?, [0., 2.]);
    Ok(())
}
