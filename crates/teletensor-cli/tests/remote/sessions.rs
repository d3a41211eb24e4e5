//! What must hold of tensors and sessions, whatever the transport.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::FutureExt;
use teletensor::nn::KvCache;
use teletensor::{DType, Device, ErrorKind, Tensor};
use tensor_testkit::{Server, Transport, clean_command, conformance, eventually, status_field};

use crate::assert_works;

tensor_testkit::on_every_transport!(
    a_server_passes_the_conformance_suite,
    eight_threads_share_tensors_and_leave_no_memory_in_use,
    many_sessions_and_killed_clients_leave_nothing_behind,
    a_failed_op_fails_only_the_reads_that_depend_on_it,
    a_second_client_is_served_while_the_first_runs_a_long_job,
    an_async_service_answers_200_requests_of_which_some_are_cancelled,
    decoding_never_copies_the_cache,
    a_tensor_larger_than_the_window_goes_up_and_comes_down_whole,
    a_read_that_times_out_fails_alone_and_its_late_reply_is_discarded,
);

/// A transport carries every op alike, so one runs the whole suite and each other its own sample.
fn a_server_passes_the_conformance_suite(transport: Transport) {
    let server = Server::start(transport, &[]);
    let device = server.connect();
    let count = conformance::count(&Device::cpu()).unwrap();
    if transport == Transport::Ws {
        assert_eq!(conformance::run(&device).unwrap(), count);
    } else {
        let passed = conformance::run_sample(&device, transport as u64).unwrap();
        assert_eq!(passed, count / conformance::SAMPLED);
    }
}

fn eight_threads_share_tensors_and_leave_no_memory_in_use(transport: Transport) {
    let server = Server::start(transport, &[]);
    let device = server.connect();
    // Each tensor is kept with the value that all of its elements must have.
    let shelf: Vec<_> = (0..4)
        .map(|i| Mutex::new((Tensor::full([33], i, DType::I64, &device).unwrap(), i)))
        .collect();
    std::thread::scope(|scope| {
        for seed in 0..8 {
            let shelf = &shelf;
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                for step in 0..3000 {
                    let [(mut a, x), (b, y)] =
                        [(); 2].map(|()| shelf[random.usize(..4)].lock().unwrap().clone());
                    if random.bool() {
                        a.add_(&b).unwrap()
                    } else {
                        a = a.add(&b).unwrap()
                    }
                    let result = (a.add(1).unwrap().remainder(1009).unwrap(), (x + y + 1) % 1009);
                    if step % 50 == 0 {
                        assert_eq!(result.0.to_vec::<i64>().unwrap(), [result.1; 33]);
                    }
                    *shelf[random.usize(..4)].lock().unwrap() = result;
                }
            });
        }
    });
    drop(shelf);
    device.sync().unwrap();
    assert_eq!((device.memory().unwrap().used, device.stats().unwrap().tensors), (0, 0));
}

/// The client that the next test starts and kills: it holds memory, and keeps the server busy.
#[test]
#[ignore = "a helper process, and no test by itself"]
fn doomed_client() {
    let Ok(spec) = std::env::var("DOOMED_CLIENT") else { return };
    let x = Tensor::ones([1 << 20], DType::F32, &spec.parse().unwrap()).unwrap();
    assert_eq!(x.sum().unwrap().item::<f32>().unwrap(), 1_048_576.0);
    println!("holding");
    while x.exp().is_ok() {}
}

fn many_sessions_and_killed_clients_leave_nothing_behind(transport: Transport) {
    let server = Server::start(transport, &["--max-grace", "1s"]);
    let round = |sessions: usize| {
        let mut command = clean_command(std::env::current_exe().unwrap());
        command
            .args(["--ignored", "--nocapture", "doomed_client"])
            .env("DOOMED_CLIENT", &server.spec);
        let mut doomed = command.stdout(Stdio::piped()).spawn().unwrap();
        assert!(
            BufReader::new(doomed.stdout.as_mut().unwrap())
                .lines()
                .any(|line| line.unwrap().ends_with("holding"))
        );
        doomed.kill().and_then(|()| doomed.wait()).unwrap();
        for _ in 0..sessions {
            let x = Tensor::ones([1 << 18], DType::F32, &server.connect()).unwrap();
            assert_eq!(x.sum().unwrap().item::<f32>().unwrap(), 262_144.0);
        }
    };
    let idle = || {
        let status = server.status();
        (status.sessions, status.memory_used_bytes) == (0, 0)
    };
    let measure = |field| status_field(server.pid(), field).unwrap_or(0);
    // The threads that a server keeps start with its first use.
    round(20);
    eventually("the server is idle", idle);
    let (threads, memory) = (measure("Threads"), measure("VmRSS"));
    let sessions = if transport.is_layered() { 20 } else { 200 };
    (0..5).for_each(|_| round(sessions));
    eventually("all is as it was", || {
        idle() && measure("Threads") <= threads && measure("VmRSS") <= memory + (32 << 20)
    });
}

fn a_failed_op_fails_only_the_reads_that_depend_on_it(transport: Transport) {
    let server = Server::start(transport, &["--memory-limit", "1MiB"]);
    let (device, neighbour) = (server.connect(), server.connect());
    let x = Tensor::from_vec(vec![1, 2, 3], [3], &device).unwrap();
    let bad_index = x.index_select(0, &x).unwrap();
    let too_large = Tensor::ones([1 << 20], DType::I32, &device).unwrap();
    let dependant = bad_index.floor_divide(0).unwrap().add(&x).unwrap();

    let cause = "index_select: index 3 is out of range for dimension 0, of size 3";
    assert_eq!(dependant.to_vec::<i32>().unwrap_err().to_string(), cause);
    assert_eq!(too_large.sum().unwrap().item::<i64>().unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(x.mul(2).unwrap().to_vec::<i32>().unwrap(), [2, 4, 6]);
    assert_eq!(device.sync().unwrap_err().to_string(), cause);
    device.sync().and(neighbour.sync()).unwrap();
    assert_works(&neighbour);
}

fn a_second_client_is_served_while_the_first_runs_a_long_job(transport: Transport) {
    let server = Server::start(transport, &[]);
    let matmuls = |device: &Device, size: usize, times: usize| {
        let x = Tensor::ones([size, size], DType::F32, device).unwrap();
        (0..times)
            .fold(x.clone(), |y, _| y.matmul(&x).unwrap().div(size).unwrap())
            .min()
            .unwrap()
            .to_vec_async::<f32>()
    };
    // Many minutes of work, which ends with its session.
    let mut long_job = matmuls(&server.connect(), 2048, 5000);
    eventually("the long job runs", || server.status().memory_used_bytes > 0);
    assert_eq!(matmuls(&server.connect(), 256, 3).wait().unwrap(), [1.0]);
    assert!((&mut long_job).now_or_never().is_none());
    drop(long_job);
    eventually("its queued work is dropped", || server.status().memory_used_bytes == 0);
}

fn a_read_that_times_out_fails_alone_and_its_late_reply_is_discarded(transport: Transport) {
    let server = Server::start(transport, &[]);
    let device = server.connect();
    let [early, late] =
        [1u8, 2].map(|value| Tensor::full([3 << 20], value, DType::U8, &device).unwrap());
    server.signal("STOP");
    let brief = Duration::from_millis(20);
    assert_eq!(early.to_vec_timeout::<u8>(brief).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(
        crate::block_on(early.to_vec_async::<u8>().timeout(brief)).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    server.signal("CONT");
    assert!(late.to_vec::<u8>().unwrap() == vec![2; 3 << 20]);
    assert!(early.to_vec::<u8>().unwrap() == vec![1; 3 << 20]);
}

fn an_async_service_answers_200_requests_of_which_some_are_cancelled(transport: Transport) {
    let server = Server::start(transport, &[]);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    let device = runtime.block_on(server.options().init_async()).unwrap();
    let weights = Tensor::ones([64, 64], DType::F32, &device).unwrap();
    let request = |n: u8| {
        let weights = weights.clone();
        async move {
            let device = weights.device();
            device.ready().await?;
            let y =
                Tensor::from_vec(vec![f32::from(n); 4096], [64, 64], &device)?.matmul(&weights)?;
            let read = y.to_vec_async::<f32>();
            // These requests are cancelled for sure, with their read on its way.
            if n.is_multiple_of(8) {
                std::future::pending::<()>().await;
            }
            read.await
        }
    };
    runtime.block_on(async {
        let tasks: Vec<_> = (0..200).map(|n| (n, tokio::spawn(request(n)))).collect();
        for (n, task) in tasks.into_iter().rev() {
            if n.is_multiple_of(4) {
                task.abort();
            }
            match task.await {
                Ok(values) => assert_eq!(values.unwrap(), [64.0 * f32::from(n); 4096]),
                Err(ended) => assert!(ended.is_cancelled() && n.is_multiple_of(4)),
            }
        }
    });
    drop((weights, runtime));
    device.sync().unwrap();
    assert_eq!(device.memory().unwrap().used, 0);
}

fn decoding_never_copies_the_cache(transport: Transport) {
    let server = Server::start(transport, &[]);
    let device = server.connect();
    let mut cache = KvCache::new([1, 1, 2000, 4], DType::F32, &device).unwrap();
    let mut position = Tensor::zeros([1], DType::I32, &device).unwrap();
    let zeros = Tensor::zeros([1, 1, 1, 4], DType::F32, &device).unwrap();
    for step in 0..2000 {
        let value = zeros.add(step).unwrap();
        let mixed = cache.attend([&zeros, &zeros, &value], &position, Default::default()).unwrap();
        position.add_(1).unwrap();
        // Batches end at reads and when they are full, so at every point of a step in turn.
        if step < 20 || step == 1999 {
            assert!(
                (mixed.mean().unwrap().item::<f32>().unwrap() - step as f32 / 2.0).abs() < 0.01
            );
        }
    }
    assert_eq!(device.stats().unwrap().copies, 0);
}

fn a_tensor_larger_than_the_window_goes_up_and_comes_down_whole(transport: Transport) {
    let server = Server::start(transport, &[]);
    let device = server.connect();
    // The window is 32 MiB.
    let values: Vec<u32> = (0..10_000_003).collect();
    assert!(
        Tensor::from_slice(&values, [values.len()], &device).unwrap().to_vec::<u32>().unwrap()
            == values
    );
    let stats = device.stats().unwrap();
    for bytes in [stats.bytes_sent, stats.bytes_received] {
        assert!((40_000_012..40_010_000).contains(&bytes), "{stats:?}");
    }
}
