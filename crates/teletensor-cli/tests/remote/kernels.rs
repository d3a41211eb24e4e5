//! What a CPU kernel takes of a server process: time past its session's end, and scratch space.
#![cfg(target_os = "linux")]

use teletensor::{
    AttentionOptions, ConvOptions, DType, Device, PoolOptions, Quantization, Result, Tensor,
    TokenInfo,
};
use tensor_ir::{ConvParams, Precision};
use tensor_testkit::{Server, Transport, eventually, status_field};

type Op = fn(&Device) -> Result<Tensor>;

/// Ones of `shape`, of which only the last `stored` dimensions take memory.
fn expanded(shape: &[usize], stored: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    Tensor::ones(&shape[shape.len() - stored..], dtype, device)?.expand(shape)
}

fn matmul([m, k, n]: [usize; 3], dtype: DType, device: &Device) -> Result<Tensor> {
    expanded(&[m, k], 1, dtype, device)?.matmul(&expanded(&[n, k], 1, dtype, device)?.t()?)
}

/// Ops that take from several seconds to days.
const LONG_OPS: [(&str, Op); 17] = [
    ("sum", |device| expanded(&[1 << 44], 0, DType::F32, device)?.sum()),
    ("sum of columns", |device| expanded(&[1 << 34, 512], 1, DType::F32, device)?.sum_dim(0, true)),
    ("argmax", |device| expanded(&[2, 1 << 42], 0, DType::I32, device)?.argmax(1, true)),
    ("blocked matmul", |device| matmul([2048, 1 << 20, 2048], DType::F32, device)),
    ("matmul by columns", |device| matmul([1, 1 << 22, 1 << 20], DType::F32, device)),
    ("matmul by rows", |device| {
        let row = expanded(&[1, 1 << 22], 1, DType::F32, device)?;
        row.matmul(&expanded(&[1 << 22, 1 << 20], 1, DType::F16, device)?)
    }),
    ("f64 matmul", |device| matmul([1 << 15, 4096, 384], DType::F64, device)),
    ("quantized matmul", |device| {
        let blocks = Tensor::zeros([1 << 15, 256 * 18], DType::U8, device)?;
        Tensor::zeros([2048, 8192], DType::F32, device)?
            .matmul_quantized(&blocks, Quantization::Q4_0)
    }),
    ("attention", |device| {
        let q = expanded(&[1, 1, 96, 1 << 18], 1, DType::F32, device)?;
        let keys = expanded(&[1, 1, 1 << 18, 1 << 18], 1, DType::F32, device)?;
        q.attention(&keys, &keys.narrow(3, 0, 1)?, AttentionOptions::default())
    }),
    ("conv2d", |device| {
        let weight = expanded(&[1, 1, 256, 256], 0, DType::F32, device)?;
        let image = expanded(&[1, 1, 2048, 2048], 0, DType::F32, device)?;
        image.conv2d(&weight, None, ConvOptions::default())
    }),
    ("conv_transpose2d", |device| {
        let weight = expanded(&[1, 1, 256, 256], 0, DType::F32, device)?;
        let image = expanded(&[1, 1, 1024, 1024], 0, DType::F32, device)?;
        image.conv_transpose2d(&weight, None, ConvOptions::default(), [0; 2])
    }),
    ("gradient of a convolution's weight", |device| {
        let params = ConvParams {
            stride: [1; 2],
            padding: [0; 2],
            dilation: [1; 2],
            groups: 1,
            precision: Precision::Highest,
        };
        let image = expanded(&[1, 1, 2048, 2048], 0, DType::F32, device)?;
        let gradient = expanded(&[1, 1, 1793, 1793], 0, DType::F32, device)?;
        let op = tensor_ir::Op::Conv2dWeightGrad { params, kernel: [256; 2] };
        Ok(image.apply_many(op, &[&gradient])?.remove(0))
    }),
    ("max_pool2d_with_indices", |device| {
        let window = PoolOptions::new([1024, 1024]).stride([1, 1]);
        Ok(expanded(&[1, 1, 2048, 2048], 0, DType::F32, device)?.max_pool2d_with_indices(window)?.1)
    }),
    ("max_pool2d", |device| {
        let window = PoolOptions::new([1024, 1024]).stride([1, 1]);
        expanded(&[1, 1, 2048, 2048], 0, DType::F32, device)?.max_pool2d(window)
    }),
    ("scatter_add", |device| {
        let index = expanded(&[1 << 42], 0, DType::I64, device)?;
        Tensor::zeros([2], DType::I64, device)?.scatter_add(0, &index, &index)
    }),
    ("topk of many rows", |device| {
        Ok(expanded(&[1 << 22, 1 << 18], 0, DType::F32, device)?.topk(1, 1, true)?.1)
    }),
    ("sort of one row", |device| Ok(Tensor::rand([1 << 25], DType::F32, device)?.sort(0, true)?.1)),
];

/// The CPU time that a server has taken, which a loaded machine does not stretch.
fn cpu_seconds(server: &Server) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", server.pid())).unwrap();
    let user_and_system = stat.rsplit(')').next().unwrap().split_whitespace().skip(11).take(2);
    user_and_system.map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
}

/// Starts `op` in a session of its own and has another served meanwhile. Then `end` ends that
/// session, given its token's name, and all that it took has to come back.
fn assert_stops((name, op): (&str, Op), end: impl FnOnce(&Server, &str, &mut Option<Tensor>)) {
    let server = Server::with_token(Transport::Ws, "root", &[]);
    let token = server.host().admin().add_token(&TokenInfo::new("ada")).unwrap();
    let start = cpu_seconds(&server);
    let mut result = op(&server.options().credential(token).new_session().init().unwrap()).ok();
    assert!(result.is_some(), "{name}");
    eventually(&format!("{name} runs"), || cpu_seconds(&server) > start + 0.4);

    let other = matmul([256, 256, 256], DType::F32, &server.connect()).unwrap();
    assert_eq!(other.sum().unwrap().item::<f32>(), Ok(16_777_216.0), "beside {name}");
    drop(other);

    let ended = cpu_seconds(&server);
    end(&server, "ada", &mut result);
    eventually(&format!("{name} has given everything back"), || {
        let status = server.status();
        status.sessions == 0 && status.memory_used_bytes == 0
    });
    let spent = cpu_seconds(&server) - ended;
    assert!(spent < 1.0, "{name} went on for {spent} s");
}

#[test]
fn every_long_op_stops_with_its_session_and_others_are_served_meanwhile() {
    for op in LONG_OPS {
        assert_stops(op, |server, _, _| server.host().admin().kill_session(1).unwrap());
    }
}

#[test]
fn a_long_op_stops_when_its_token_is_revoked_or_its_client_closes() {
    assert_stops(LONG_OPS[0], |server, token, _| {
        assert_eq!(server.host().admin().revoke_token(token), Ok(1));
    });
    assert_stops(LONG_OPS[0], |_, _, result| *result = None);
}

#[test]
fn a_kernel_reads_a_broadcast_input_within_the_memory_limit() {
    const LEN: usize = 16 << 20;
    let rope: Op = |device| {
        let angles = expanded(&[LEN / 2], 0, DType::F32, device)?;
        expanded(&[LEN], 0, DType::F32, device)?.rope(&angles, &angles)
    };
    let attention: Op = |device| {
        let keys = expanded(&[1, 1, LEN, 1], 0, DType::F32, device)?;
        let mask = expanded(&[LEN], 0, DType::Bool, device)?;
        keys.narrow(2, 0, 1)?.attention(&keys, &keys, AttentionOptions::default().mask(&mask))
    };
    let conv: Op = |device| {
        let weight = expanded(&[LEN / 4, 1, 1, 1], 0, DType::F32, device)?;
        let bias = expanded(&[LEN / 4], 0, DType::F32, device)?;
        weight.narrow(0, 0, 1)?.conv2d(&weight, Some(&bias), ConvOptions::default())
    };
    // Each takes 64 MiB that count, and a copy of its broadcast input that did not would pass the limit.
    for (name, op, largest) in
        [("rope", rope, 2.0), ("attention", attention, 1.0), ("conv", conv, 2.0)]
    {
        let server = Server::start(Transport::Ws, &["--memory-limit", "80MiB"]);
        let device = server.connect();
        crate::assert_works(&device);
        let before = status_field(server.pid(), "VmHWM").unwrap();
        assert_eq!(op(&device).unwrap().max().unwrap().item::<f32>(), Ok(largest), "{name}");
        let grown = status_field(server.pid(), "VmHWM").unwrap() - before;
        assert!(grown < 80 << 20, "{name} took {} MiB", grown >> 20);
    }
}
