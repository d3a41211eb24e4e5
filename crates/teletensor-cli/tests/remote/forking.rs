//! A client process that forks.
#![cfg(unix)]
#![allow(unsafe_code, reason = "the standard library has no fork")]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use teletensor::{Announcement, ConnectionState, DType, Device, ErrorKind, RemoteServer, Tensor};
use tensor_testkit::{Server, Transport, eventually};

use crate::moves::{counting, is_counting};
use crate::{assert_fails, assert_works, block_on, is_alone_on_linux};

/// Gives `inherited` to `child` in a forked process, which then exits as a program does. The parent
/// gets it back.
fn fork_with<T>(inherited: T, child: impl FnOnce(T)) -> T {
    // SAFETY: this process runs one test, whose subject is what the library does in a child.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::alarm(60);
            libc::exit(catch_unwind(AssertUnwindSafe(|| child(inherited))).is_err().into());
        }
        let mut status = 0;
        assert_eq!((libc::waitpid(pid, &mut status, 0), status), (pid, 0), "the child has failed");
    }
    inherited
}

const FORKED: &str = "forked from; open the device again";

/// `open` gives the device that the process shares.
fn a_child_gets_errors_and_opens_the_device_anew(open: impl Fn() -> Device) {
    let device = open();
    let x = counting(1 << 20, &device);
    let unread = x.to_vec_async::<i32>();
    let watch = device.watch_connection().unwrap();
    // This leaves a batch that waits for its timer.
    let y = x.neg().unwrap();

    let (device, x, y, unread) = fork_with((device, x, y, unread), |(device, x, y, unread)| {
        assert_eq!(x.neg().unwrap_err().kind(), ErrorKind::SessionLost);
        assert_fails(y.to_vec::<i32>(), FORKED);
        assert_fails(unread.wait(), FORKED);
        assert_fails(device.sync(), FORKED);
        assert_fails(block_on(device.ready()), FORKED);
        assert_fails(device.profile(|| ()).map(drop), FORKED);
        assert_fails(device.watch_connection(), FORKED);
        assert_fails(Tensor::from_vec(vec![1], [1], &device), FORKED);
        assert_fails(Tensor::randn([1], DType::F32, &device), FORKED);
        if let Some(mut watch) = watch.clone() {
            assert!(matches!(watch.wait(Duration::MAX), Some(ConnectionState::Ended(_))));
        }

        let own = open();
        assert!(own != device && own == open());
        assert_fails(x.to_device(&own), FORKED);
        assert_fails(counting(1 << 20, &own).add(&x), FORKED);
        drop((device, x, y));
        let square = Tensor::ones([512, 512], DType::F32, &own).unwrap();
        assert_eq!(square.matmul(&square).unwrap().min().unwrap().item::<f32>(), Ok(512.0));
        let own = fork_with(own, |own| {
            assert_fails(own.sync(), FORKED);
            assert_works(&open());
        });
        assert_works(&own);
    });
    assert!(is_counting(&x) && is_counting(&y.neg().unwrap()));
    assert_eq!(unread.wait().unwrap().len(), 1 << 20);
    assert!(device == open() && device.stats().unwrap().reconnects == 0);
}

#[test]
fn a_forked_child_cannot_use_or_harm_a_remote_session() {
    if !is_alone_on_linux() {
        return;
    }
    for transport in [Transport::Ws, Transport::Wss, Transport::Iroh] {
        let server = Server::start(transport, &[]);
        a_child_gets_errors_and_opens_the_device_anew(|| server.options().init().unwrap());
    }
}

#[test]
fn a_forked_child_gets_a_cpu_device_of_its_own() {
    if is_alone_on_linux() {
        a_child_gets_errors_and_opens_the_device_anew(Device::cpu);
    }
}

#[test]
fn a_forked_child_is_told_that_its_parents_gpu_driver_is_gone() {
    if is_alone_on_linux() && tensor_testkit::has_gpu() {
        let device = fork_with(Device::wgpu(0).unwrap(), |device| {
            assert_fails(device.sync(), FORKED);
            assert_fails(Device::wgpu(0), "does not survive a fork");
        });
        assert_works(&device);
    }
}

#[test]
fn a_forked_childs_batches_leave_by_themselves() {
    if !is_alone_on_linux() {
        return;
    }
    let server = Server::start(Transport::Ws, &[]);
    fork_with(server.connect(), |_| {
        let _unread = counting(1 << 20, &server.connect());
        eventually("the op has come", || server.status().memory_used_bytes >= 4 << 20);
    });
}

#[test]
fn a_forked_child_leaves_its_parents_server_running_and_announced() {
    if !is_alone_on_linux() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let server = RemoteServer::new([Device::cpu()]).with_websocket("127.0.0.1:0").start().unwrap();
    let spec = server.device_strings()[0].clone();
    let announcement = Announcement::new(folder.path(), "box", server.device_strings()).unwrap();
    let _kept = fork_with((server, announcement), |(server, _announcement)| {
        server.shutdown();
        assert_works(&spec.parse().unwrap());
    });
    assert!(folder.path().join("box.toml").exists());
    assert_works(&spec.parse().unwrap());
}

#[test]
fn a_child_connects_anew_though_its_parent_is_at_work_when_it_forks() {
    if !is_alone_on_linux() {
        return;
    }
    let server = Server::start(Transport::Ws, &[]);
    let stop = AtomicBool::new(false);
    let devices = [server.connect(), Device::cpu()];
    std::thread::scope(|scope| {
        for device in &devices {
            scope.spawn(|| {
                while !stop.load(Relaxed) {
                    assert_works(device);
                }
            });
        }
        let all = catch_unwind(AssertUnwindSafe(|| {
            for _ in 0..100 {
                fork_with(devices.each_ref().map(|it| counting(9, it)), |old| {
                    drop(old);
                    assert_works(&server.connect());
                    assert_works(&Device::cpu());
                });
            }
        }));
        stop.store(true, Relaxed);
        all.unwrap();
    });
}
