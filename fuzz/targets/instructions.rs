//! Any stream of instructions on the CPU backend. A panic aborts, though a runner would catch it.
#![no_main]

use std::sync::LazyLock;
use std::sync::mpsc::{Sender, channel};

use bytes::Bytes;
use fastrand::Rng;
use teletensor_fuzz::{is_small, random_call, random_input, rows};
use tensor_compute::{Answer, Backend, ComputeChannel, Reply};
use tensor_cpu::CpuOptions;
use tensor_ir::{
    DType, ErrorKind, Instruction, Meta, Op, OpSpec, Result, TensorId, TensorIr, TensorStatus,
    infer,
};

static BACKEND: LazyLock<Backend> =
    LazyLock::new(|| CpuOptions::default().threads(1).memory_limit(8 << 20).build());

static ROWS: LazyLock<Vec<OpSpec>> = LazyLock::new(rows);

struct Checked(Sender<()>);

impl Reply for Checked {
    fn data(&mut self, _: Bytes) {}

    fn finish(self: Box<Self>, answer: Result<Answer>) {
        assert!(
            !answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::Internal),
            "{answer:?}"
        );
        let _ = self.0.send(());
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[row, seed @ ..], mut bytes)) = input.split_first_chunk::<9>() else { return };
    let session = BACKEND.open(drop).unwrap();
    let (sender, answers) = channel();
    let used = |id: usize, status| TensorIr { id: TensorId(id as u32), status };
    // Runs an op on the tensors `ids`, if that is valid and quick. Its outputs take the next ids.
    let run = |metas: &mut Vec<Meta>, op: Op, ids: &[usize]| {
        let inputs = Vec::from_iter(ids.iter().map(|id| &metas[*id]));
        let made = infer(&op, &inputs).map(|it| it.outputs().to_vec());
        let Some(made) = made.ok().filter(|made| made.iter().all(is_small)) else { return };
        let inputs = ids.iter().map(|id| used(*id, TensorStatus::ReadOnly)).collect();
        let outputs =
            (metas.len()..).take(made.len()).map(|id| used(id, TensorStatus::NotInit)).collect();
        session.execute(vec![Instruction { op, inputs, outputs }]);
        for meta in made {
            session.read(TensorId(metas.len() as u32), Box::new(Checked(sender.clone())));
            metas.push(meta);
        }
    };
    let shapes: [&[usize]; 8] =
        [&[], &[1], &[4], &[0, 4], &[4, 4], &[2, 4, 4], &[2, 2, 4, 4], &[1, 2, 1, 4]];
    let mut metas = Vec::new();
    for (dtype, shape) in [DType::F32, DType::I32, DType::Bool]
        .into_iter()
        .flat_map(|it| shapes.map(|shape| (it, shape)))
    {
        let meta = Meta::new(shape, dtype).unwrap();
        let element = |at: usize| {
            if dtype == DType::F32 {
                (at as f32 - 3.0).to_le_bytes()
            } else {
                [at as u8 % 3, 0, 0, 0]
            }
        };
        let data =
            (0..meta.shape.numel()).flat_map(|at| element(at).into_iter().take(dtype.size()));
        session.create(TensorId(metas.len() as u32), &meta, data.collect());
        metas.push(meta);
    }

    // A row of the op table, on inputs that it accepts. They stay for the ops below.
    let mut random = Rng::with_seed(u64::from_le_bytes(seed));
    if let Some(call) = random_call(ROWS[usize::from(row) % ROWS.len()], &mut random, 20_000) {
        let mut ids = Vec::new();
        for meta in &call.inputs {
            let input = random_input(meta, &mut random, true);
            let flat = metas.len();
            session.create(TensorId(flat as u32), &input.flat, input.bytes.into());
            metas.push(input.flat);
            ids.push(metas.len());
            run(&mut metas, input.view, &[flat]);
        }
        run(&mut metas, call.op, &ids);
    }
    // Ops as on the wire, with a byte for each input.
    while let Ok(((op, inputs), rest)) = postcard::take_from_bytes::<(Op, Vec<u8>)>(bytes) {
        bytes = rest;
        let ids: Vec<_> = inputs.iter().map(|it| usize::from(*it) % metas.len()).collect();
        run(&mut metas, op, &ids);
    }
    // Then one whose ids and statuses are anything, which may take its inputs' buffers.
    if let Ok(last) = postcard::from_bytes::<Instruction>(bytes.get(1..).unwrap_or_default()) {
        let inputs: Vec<_> =
            last.inputs.iter().filter_map(|it| metas.get(it.id.0 as usize)).collect();
        if !infer(&last.op, &inputs).is_ok_and(|it| !it.outputs().iter().all(is_small)) {
            session.execute(vec![last]);
        }
    }
    session.sync(Box::new(Checked(sender)));
    answers.iter().count();
});
