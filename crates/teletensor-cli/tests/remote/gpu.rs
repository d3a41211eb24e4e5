//! A server with a GPU.

use teletensor::{DType, Device, DeviceKind, GpuAdapter, GpuOptions, RpcOptions, Tensor, Workers};
use tensor_testkit::{
    Server, Transport, clean_command, conformance, error_line, eventually, has_gpu,
};

use crate::command::printed;
use crate::{assert_fails, assert_works, file_with};

/// A server of the GPU and the CPU; none if the test has to be skipped.
pub fn mixed_server(arguments: &[&str]) -> Option<Server> {
    has_gpu().then(|| {
        Server::start(
            Transport::Ws,
            &[&["--device", "wgpu:0", "--device", "cpu"], arguments].concat(),
        )
    })
}

#[test]
fn a_served_gpu_passes_a_sample_of_the_conformance_suite() {
    let Some(server) = mixed_server(&[]) else { return };
    let device = server.connect();
    let expected = conformance::count(&device).unwrap() / conformance::SAMPLED;
    assert_eq!(conformance::run_sample(&device, 5).unwrap(), expected);
}

#[test]
fn a_huge_matmul_leaves_others_served_and_stops_with_its_session() -> teletensor::Result<()> {
    if !has_gpu() {
        return Ok(());
    }
    let server = Server::with_token(Transport::Ws, "root", &["--device", "wgpu:0"]);
    let greedy = server.options().new_session().init()?;
    let side = Tensor::ones([1], DType::F32, &greedy)?.expand([4096, 60_000])?;
    // One takes lavapipe many minutes, and all of them take a fast GPU some.
    let mut _result = None;
    for _ in 0..2000 {
        _result = Some(side.matmul(&side.t()?)?);
    }
    let is_running = || server.status().memory_used_bytes >= 4096 * 4096 * 4;
    eventually("the matmul runs", is_running);

    let other = server.options().new_session().init()?;
    let mut x = Tensor::zeros([1], DType::F32, &other)?;
    for step in 1..=5u8 {
        x = x.add(1)?;
        assert_eq!(x.to_vec::<f32>()?, [f32::from(step)]);
    }
    assert!(is_running());
    drop((x, other));
    server.host().admin().kill_session(1)?;
    eventually("the matmul has given everything back", || {
        let status = server.status();
        status.sessions == 0 && status.memory_used_bytes == 0
    });
    Ok(())
}

#[test]
fn one_server_hosts_both_kinds_and_no_session_sees_what_another_has_freed() {
    let Some(server) = mixed_server(&["--memory-limit", "8MiB"]) else { return };
    let devices = server.host().devices().unwrap();
    assert_eq!(
        Vec::from_iter(devices.iter().map(|it| it.kind().unwrap())),
        [DeviceKind::Gpu, DeviceKind::Cpu]
    );
    let secret = Tensor::full([1 << 16], 7, DType::I32, &devices[1])
        .unwrap()
        .to_device(&devices[0])
        .unwrap();
    assert_eq!(
        secret.add(1).unwrap().to_device(&devices[1]).unwrap().min().unwrap().item::<i32>(),
        Ok(8)
    );
    assert_fails(
        Tensor::ones([3 << 20], DType::F32, &devices[0]).unwrap().to_vec::<f32>(),
        "out of memory",
    );
    devices.iter().for_each(assert_works);
    drop((secret, devices));
    eventually("the memory is free", || server.status().memory_used_bytes == 0);
    assert!(crate::unchecked_peer::unwritten_bytes(&server, 1 << 18) == [0; 1 << 18]);
}

#[test]
fn devices_lists_each_adapter_and_serve_hosts_the_real_ones_before_the_cpu() {
    let listing = printed(&["devices"]);
    assert_eq!(listing.lines().count(), 2 + GpuAdapter::all().len());
    for ((index, adapter), line) in
        GpuAdapter::all().iter().enumerate().zip(listing.lines().skip(2))
    {
        assert!(
            line.starts_with(&format!("wgpu:{index} "))
                && line.contains(adapter.name())
                && line.contains(adapter.api())
                && line.contains("iB"),
            "{line}"
        );
        assert_eq!(line.contains("software"), adapter.is_software());
    }
    let mut command = clean_command(env!("CARGO_BIN_EXE_teletensor"));
    let server =
        Server::from_command(command.args(["serve", "--listen", "127.0.0.1:0"]), Transport::Ws);
    let kinds = server.host().devices().unwrap().into_iter().map(|device| device.kind().unwrap());
    let gpus =
        GpuAdapter::all().iter().filter(|adapter| !adapter.is_software()).map(|_| DeviceKind::Gpu);
    assert!(kinds.eq(gpus.chain([DeviceKind::Cpu])));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only there is Vulkan the one way to a GPU")]
fn without_a_driver_a_gpu_is_refused_in_one_line() {
    let mut command = Server::command(Transport::Ws, &["--device", "wgpu:0"]);
    let output = command
        .env("VK_ICD_FILENAMES", "none.json")
        .env("VK_DRIVER_FILES", "none.json")
        .output()
        .unwrap();
    assert!(error_line(&output).contains("no GPU adapter; install a Vulkan driver"));
    if has_gpu() {
        assert!(
            error_line(
                &Server::command(Transport::Ws, &["--device", "99"])
                    .env_remove("NODEVICE_SELECT")
                    .output()
                    .unwrap()
            )
            .contains("there is no wgpu:99")
        );
    }
}

#[test]
fn a_local_gpu_takes_part_only_if_it_is_listed_and_comes_back_by_its_map() {
    let Some(server) = mixed_server(&[]) else { return };
    let (list, mut options) =
        (file_with(format!("[workers]\nbox = '{}'", server.spec)), RpcOptions::default());
    options.set_init_method(&format!("file://{}", list.display())).unwrap();
    let x = Tensor::ones([2], DType::F32, &Device::wgpu_with(0, &GpuOptions::default()).unwrap())
        .unwrap();
    let send = |options: &RpcOptions| Workers::init(options).unwrap().send(&x, "box");
    assert_fails(send(&options), "no entry from wgpu:0");
    assert_fails(
        send(options.set_devices([1]).unwrap()),
        "wgpu:0 is not among the devices that take part",
    );

    options.set_devices([0]).unwrap().set_device_map("box", [("0", "wgpu:0")]).unwrap();
    let workers = Workers::init(&options).unwrap();
    let there = workers.send(&x, "box").unwrap();
    assert_eq!(
        (there.device().kind(), workers.receive(&there).unwrap().device()),
        (Ok(DeviceKind::Gpu), x.device())
    );
}
