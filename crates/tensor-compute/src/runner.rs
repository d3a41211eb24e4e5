//! Checks each request, runs it on the backend, and confines what fails.

mod custom;
mod load;
mod read;
mod record;
mod upload;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use tensor_ir::{Error, ErrorKind, Instruction, Meta, Op, Result, TensorId, TensorStatus, infer};

use self::record::Recording;
use crate::table::{Live, Table, unknown};
use crate::{Answer, Backend, ComputeServer, Counters, Query, Reply, Request, Route, Work};

pub struct Runner<S: ComputeServer> {
    // Declared before the server, so that the tensors are dropped first.
    table: Table<S::Tensor>,
    inputs: Vec<S::Tensor>,
    outputs: Vec<S::Tensor>,
    loading: Result<load::Loading<S::Tensor>>,
    /// Oldest first.
    reads: VecDeque<read::InFlightRead<S>>,
    server: S,
    backend: Backend,
    first_failure: Option<Error>,
    ops: u64,
    recording: Option<Recording>,
    /// The time that ops and the waits for them have taken, which leaves out waits for a peer.
    pub busy: Duration,
}

impl<S: ComputeServer> Runner<S> {
    pub fn new(server: S, backend: Backend) -> Self {
        let (table, inputs, outputs) =
            (Table::new(backend.max_tensors, backend.budget().clone()), Vec::new(), Vec::new());
        let loading = Err(load::not_begun());
        Self {
            table,
            inputs,
            outputs,
            loading,
            reads: VecDeque::new(),
            server,
            backend,
            first_failure: None,
            ops: 0,
            recording: None,
            busy: Duration::ZERO,
        }
    }

    pub fn handle(&mut self, request: Request, stopped: &AtomicBool) {
        let work = match request {
            Request::Execute(_) => Work::Batch,
            Request::Import { .. } => Work::Move,
            Request::Query { .. } => return self.serve(request, stopped),
            _ => Work::Upload,
        };
        self.recorded(work, |runner| runner.serve(request, stopped));
    }

    /// Runs `job`, which a profile counts as `work`.
    pub fn recorded(&mut self, work: Work, job: impl FnOnce(&mut Self)) {
        let start = self.recording.as_ref().map(|_| Instant::now());
        job(self);
        if let Some(start) = start {
            self.record(work, start);
        }
    }

    fn record(&mut self, work: Work, start: Instant) {
        if let Some(recording) = &mut self.recording {
            recording.add(work, start);
        }
    }

    /// Waits for the op that has just been started, so that its time is its own.
    #[cold]
    fn record_op(&mut self, op: &Op, start: Instant) {
        if *op != Op::Drop {
            self.call_backend(S::settle);
            guarded(|| self.server.sync()).unwrap_or_else(|cause| self.note(&cause));
            self.record(Work::op(op.spec()), start);
        }
    }

    fn serve(&mut self, request: Request, stopped: &AtomicBool) {
        match request {
            Request::Execute(batch) => {
                let start = Instant::now();
                for instruction in batch.iter().take_while(|_| !stopped.load(Ordering::Relaxed)) {
                    self.ops += 1;
                    let start = self.recording.as_ref().map(|_| Instant::now());
                    if let Err(cause) = self.execute(instruction) {
                        self.poison(instruction, cause);
                    }
                    if let Some(start) = start {
                        self.record_op(&instruction.op, start);
                    }
                }
                self.call_backend(S::flush);
                self.table.shrink();
                self.busy += start.elapsed();
            }
            Request::Create { id, dims, dtype, data } => {
                let made = self.create(&dims, dtype, Some(&data));
                self.insert(id, made);
            }
            Request::Empty { id, dims, dtype } => {
                let made = self.create(&dims, dtype, None);
                self.insert(id, made);
            }
            Request::Write { id, offset, data } => {
                if let Err(cause) = self.write(id, offset, &data) {
                    match self.table.remove(id) {
                        Some(_) => self.insert(id, Err(cause)),
                        None => self.note(&cause),
                    }
                }
            }
            Request::Import { id, dims, dtype, source, reply, .. } => {
                // Its source may be waiting for one of them.
                if !self.finish_reads(stopped) {
                    return;
                }
                let made = self.import(&dims, dtype, &*source, stopped);
                let answer = made
                    .as_ref()
                    .map(|_| Answer::Moved { route: Route::ThroughClient })
                    .map_err(Error::clone);
                self.insert(id, made);
                drop(source);
                reply.finish(answer);
            }
            Request::Query { query, reply } => self.answer(query, reply, stopped),
        }
    }

    #[inline]
    fn execute(&mut self, instruction: &Instruction) -> Result<()> {
        let Instruction { op, inputs, outputs } = instruction;
        let well_formed = outputs.iter().all(|output| output.status == TensorStatus::NotInit)
            && inputs.iter().all(|input| input.status != TensorStatus::NotInit);
        if !well_formed {
            return Err(malformed(op));
        }
        if let (Op::Drop, [input], []) = (op, &inputs[..], &outputs[..]) {
            return self.table.discard(input.id);
        }

        let mut metas = SmallVec::<[&Meta; 5]>::new();
        for input in inputs {
            metas.push(&self.table.get(input.id)?.meta);
        }
        let checked = infer(op, &metas)?;
        if checked.outputs().len() != outputs.len() {
            return Err(malformed(op));
        }
        self.backend.info().check_op(&checked, &metas)?;
        let custom = match op {
            Op::Custom { call } => {
                Some((call, metas.iter().map(|meta| **meta).collect::<Vec<_>>()))
            }
            _ => None,
        };
        drop(metas);

        for (i, input) in inputs.iter().enumerate() {
            let used_again = || inputs[i + 1..].iter().any(|later| later.id == input.id);
            if input.status == TensorStatus::ReadWrite && !used_again() {
                self.inputs
                    .push(self.table.remove(input.id).ok_or_else(|| unknown(input.id))??.tensor);
            } else {
                let live = self.table.get_mut(input.id)?;
                live.writable = false;
                self.inputs.push(live.tensor.clone());
            }
        }
        match custom {
            Some((call, metas)) => self.call(call, &metas, checked.outputs())?,
            None => guarded(|| self.server.execute(&checked, &mut self.inputs, &mut self.outputs))
                .map_err(|cause| cause.context(op.spec()))?,
        }
        self.inputs.clear();
        if self.outputs.len() != outputs.len() {
            let message = format!("{}: the backend made {} outputs", op.spec(), self.outputs.len());
            return Err(Error::new(ErrorKind::Internal, message));
        }
        for ((tensor, meta), output) in self.outputs.drain(..).zip(checked.outputs()).zip(outputs) {
            let live = Live { meta: *meta, tensor, writable: false };
            if let Err(cause) = self.table.insert(output.id, Ok(live)) {
                self.first_failure.get_or_insert(cause);
            }
        }
        Ok(())
    }

    /// Leaves the table as the instruction would have, with `cause` in place of each output.
    #[cold]
    fn poison(&mut self, instruction: &Instruction, cause: Error) {
        self.note(&cause);
        self.inputs.clear();
        self.outputs.clear();
        for input in instruction.inputs.iter().filter(|it| it.status == TensorStatus::ReadWrite) {
            self.table.remove(input.id);
        }
        for output in &instruction.outputs {
            self.insert(output.id, Err(cause.clone()));
        }
    }

    fn insert(&mut self, id: TensorId, entry: Result<Live<S::Tensor>>) {
        if let Err(cause) = &entry {
            self.note(cause);
        }
        if let Err(cause) = self.table.insert(id, entry) {
            self.note(&cause);
        }
    }

    /// Calls a method of the backend that has no result, and notes a panic in it.
    fn call_backend(&mut self, method: fn(&mut S)) {
        let called = guarded(|| {
            method(&mut self.server);
            Ok(())
        });
        called.unwrap_or_else(|cause| self.note(&cause));
    }

    fn note(&mut self, cause: &Error) {
        let earlier = self.server.take_failure();
        self.first_failure.get_or_insert_with(|| earlier.unwrap_or_else(|| cause.clone()));
    }

    fn answer(&mut self, query: Query, mut reply: Box<dyn Reply>, stopped: &AtomicBool) {
        if !matches!(query, Query::Read { .. }) && !self.finish_reads(stopped) {
            return;
        }
        let answer = match query {
            Query::Read { id } => return self.read(id, reply, stopped),
            Query::Sync => {
                let start = Instant::now();
                let synced = guarded(|| self.server.sync());
                self.busy += start.elapsed();
                self.first_failure.take().map_or(synced, Err).map(|()| Answer::Done)
            }
            Query::Counters => {
                self.call_backend(S::settle);
                let mut counters = Counters::default();
                let (used, limit) = self.backend.budget().tightest();
                counters.push(Counters::MEMORY_USED, used);
                counters.push(Counters::MEMORY_LIMIT, limit);
                counters.push(Counters::TENSORS, self.table.held());
                counters.push(Counters::OPS, self.ops);
                self.server.counters(&mut counters);
                Ok(Answer::Counters { counters })
            }
            Query::Reserve { bytes } => self.backend.budget().reserve(bytes).map(|_| Answer::Done),
            Query::StartProfile => {
                self.recording = None;
                Recording::start(self.backend.budget()).map(|recording| {
                    self.recording = Some(recording);
                    Answer::Done
                })
            }
            Query::EndProfile => {
                if let Some(recording) = self.recording.take() {
                    reply.data(recording.finish());
                }
                Ok(Answer::Done)
            }
        };
        reply.finish(answer);
    }
}

#[cold]
fn malformed(op: &Op) -> Error {
    Error::invalid(format!("{}: malformed instruction", op.spec()))
}

/// Runs code of a backend or an application, turning a panic into an error.
#[inline]
pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::new(ErrorKind::Internal, format!("it panicked: {text}")))
    })
}
