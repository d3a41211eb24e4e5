//! Instructions that no client would send, on the CPU and on a GPU.

use fastrand::Rng;
use teletensor::{DType, ErrorKind, Precision};
use tensor_compute::{Query, Request};
use tensor_ir::{AttentionParams, Meta, Op, TensorId, infer};
use tensor_router::RunnerChannel;
use tensor_testkit::{Server, Transport};

use crate::unchecked_peer::{Peer, create, execute, random_op};

/// A cache of two blocks of two tokens, of which a sequence has both.
fn bad_blocks_and_positions_fail_that_op_alone(server: &Server) {
    let params = AttentionParams {
        scale: 1.0,
        softcap: None,
        causal: true,
        window: None,
        masked: false,
        positioned: true,
        paged: true,
        precision: Precision::Highest,
    };
    let words = |numbers: &[i32]| numbers.iter().flat_map(|it| it.to_le_bytes()).collect();
    for (position, table, complaint) in [
        (3, [1, 0], None),
        (0, [0, 2], Some("block 2")),
        (0, [-1, 0], Some("block -1")),
        (4, [0, 1], Some("position")),
        (-1, [0, 1], Some("position")),
        (i32::MAX, [0, 1], Some("position")),
    ] {
        let peer = Peer::of(server);
        peer.0.submit(create(0, &[2, 1, 2, 1], DType::F32, vec![0; 16]));
        peer.0.submit(create(1, &[1, 1, 1, 1], DType::F32, 1f32.to_le_bytes().into()));
        peer.0.submit(create(2, &[1], DType::I32, words(&[position])));
        peer.0.submit(create(3, &[1, 2], DType::I32, words(&table)));
        peer.0.submit(execute(Op::CacheWrite, &[0, 1, 2, 3], &[4]));
        peer.0.submit(execute(Op::Attention { params }, &[1, 0, 0, 2, 3], &[5]));
        for id in [4, 5] {
            match (peer.ask(Query::Read { id: TensorId(id) }), complaint) {
                (Ok(_), None) => {}
                (Err(error), Some(words)) if error.to_string().contains(words) => {
                    assert_eq!(error.kind(), ErrorKind::InvalidUse)
                }
                other => panic!("output {id} at {position} of {table:?}: {other:?}"),
            }
        }
        assert_eq!(peer.ask(Query::Read { id: TensorId(0) }).unwrap(), [0; 16]);

        peer.0.submit(create(6, &[0, 1, 2, 1], DType::F32, Vec::new()));
        peer.0.submit(execute(Op::CacheWrite, &[6, 1, 2, 3], &[7]));
        let error = peer.ask(Query::Read { id: TensorId(7) }).unwrap_err();
        assert!(error.to_string().contains("the cache has no block"), "{error}");
    }
}

#[test]
fn a_block_past_the_cache_or_a_position_past_the_end_fails_that_op_alone() {
    bad_blocks_and_positions_fail_that_op_alone(&Server::start(
        Transport::Ws,
        &["--device", "cpu"],
    ));
    crate::gpu::mixed_server(&[]).inspect(bad_blocks_and_positions_fail_that_op_alone);
}

/// Whatever `infer` lets through, on views and empty tensors of every kind, a kernel must take.
#[test]
fn no_kernel_panics_on_a_random_stream_of_instructions() {
    random_streams(&Server::start(Transport::Ws, &["--memory-limit", "64MiB"]), 1, 40);
}

#[test]
fn the_gpu_and_the_cpu_agree_on_a_random_stream_of_instructions() {
    crate::gpu::mixed_server(&[]).inspect(|server| random_streams(server, 2, 12));
}

/// The values of a float `dtype`.
fn numbers(dtype: DType, bytes: &[u8]) -> impl Iterator<Item = f64> {
    bytes.chunks(dtype.size()).map(move |bytes| match *bytes {
        [low, high] if dtype == DType::F16 => teletensor::f16::from_le_bytes([low, high]).into(),
        [low, high] => f64::from(f32::from_le_bytes([0, 0, low, high])),
        [a, b, c, d] => f32::from_le_bytes([a, b, c, d]).into(),
        _ => f64::from_le_bytes(bytes.try_into().unwrap()),
    })
}

/// Whether two devices' bytes of one result of `op` differ only by rounding.
fn are_close(op: &Op, dtype: DType, a: &[u8], b: &[u8]) -> bool {
    let bound = if dtype.size() == 2 { 1e-2 } else { 1e-4 };
    let close = |(a, b): (f64, f64)| {
        a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= bound * b.abs().max(1.0)
    };
    // Which parts of a transform a NaN reaches depends on the algorithm.
    let has_nan = |bytes| numbers(dtype, bytes).any(f64::is_nan);
    if matches!(op, Op::Fft { .. }) && has_nan(a) && has_nan(b) {
        return true;
    }
    a == b || (dtype.is_float() && numbers(dtype, a).zip(numbers(dtype, b)).all(close))
}

/// Runs the same streams on each of a server's `devices`, the last of which is the reference.
fn random_streams(server: &Server, devices: usize, streams: usize) {
    let mut random = Rng::with_seed(1);
    for _ in 0..streams {
        let (peers, mut metas) =
            (Vec::from_iter((0..devices).map(|index| Peer::on(server, index))), Vec::new());
        let submit =
            |request: &dyn Fn() -> Request| peers.iter().for_each(|peer| peer.0.submit(request()));
        for id in 0..16 {
            let rank = random.choice([0, 1, 2, 3, 4, 4, 4]).unwrap();
            let dims: Vec<_> =
                (0..rank).map(|_| random.choice([0, 1, 1, 1, 2, 2, 2, 2, 3, 6]).unwrap()).collect();
            let meta = Meta::new(&dims, if id < 12 { DType::F32 } else { DType::I32 }).unwrap();
            let word = |_| {
                if id < 12 {
                    f32::from(random.i8(-3..4)).to_le_bytes()
                } else {
                    random.u32(..2).to_le_bytes()
                }
            };
            let bytes: Vec<u8> = (0..meta.shape.numel()).flat_map(word).collect();
            submit(&|| create(id, &dims, meta.dtype, bytes.clone()));
            metas.push(meta);
        }
        while metas.len() < 160 {
            // Rules that are hard to meet get many tries, or their kernels would never run.
            let op = random_op(&mut random);
            let attempt = |_| {
                let ids: Vec<u32> =
                    (0..random.usize(..6)).map(|_| random.u32(..metas.len() as u32)).collect();
                let inputs: Vec<_> = ids.iter().map(|&id| &metas[id as usize]).collect();
                let made = infer(&op, &inputs).ok()?;
                let is_listed =
                    peers.iter().all(|it| it.0.info().unwrap().has_kernel(&made, &inputs));
                (is_listed && made.outputs().iter().all(teletensor_fuzz::is_small))
                    .then(|| (ids, made.outputs().to_vec()))
            };
            let Some((inputs, made)) = (0..50).find_map(attempt) else { continue };
            let outputs: Vec<u32> = (metas.len() as u32..).take(made.len()).collect();
            submit(&|| execute(op.clone(), &inputs, &outputs));
            let what = format!(
                "{op:?} of {:?}",
                Vec::from_iter(inputs.iter().map(|&id| metas[id as usize]))
            );
            let mut results: Vec<_> = peers
                .iter()
                .map(|peer| peer.ask(Query::Read { id: TensorId(outputs[0]) }))
                .collect();
            let want = results[devices - 1].clone();
            for got in results.drain(..) {
                match (got, &want) {
                    (Ok(got), Ok(want)) if got != *want => {
                        assert!(
                            got.len() == want.len() && are_close(&op, made[0].dtype, &got, want),
                            "{what}: {got:?} and {want:?}"
                        );
                        // A later comparison or sort would make much of the difference.
                        submit(&|| execute(Op::Drop, &outputs[..1], &[]));
                        submit(&|| create(outputs[0], &made[0].shape, made[0].dtype, want.clone()));
                    }
                    (Ok(got), Ok(_)) => assert_eq!(got.len() as u64, made[0].bytes()),
                    (Err(error), Err(_)) => {
                        assert_eq!(error.kind(), ErrorKind::InvalidUse, "{what}: {error}")
                    }
                    differing => panic!("{what}: {differing:?}"),
                }
            }
            metas.extend(made);
        }
    }
}
