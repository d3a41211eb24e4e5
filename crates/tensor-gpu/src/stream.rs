//! One session's commands, which go to the driver in batches.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;

use smallvec::SmallVec;
use tensor_ir::{Error, ErrorKind, Result};
use wgpu::{BindGroupEntry, BindingResource, BufferBinding, BufferUsages};

use crate::gpu::Gpu;
use crate::pipelines::Pipeline;

/// The launches in a batch.
const BATCH: usize = 64;
/// The batches that the GPU may be behind. More would only delay other sessions.
const IN_FLIGHT: usize = 2;
/// The bytes of a batch's parameters, and the alignment of each launch's on every adapter.
const PARAMETER_BYTES: usize = 64 << 10;
const PARAMETER_ALIGNMENT: usize = 256;

pub type Buffers = SmallVec<[wgpu::Buffer; 8]>;

#[allow(clippy::large_enum_variant, reason = "nearly all are launches")]
enum Command {
    Launch { pipeline: Arc<Pipeline>, buffers: Buffers, parameters: [u64; 2], groups: [u32; 2] },
    Encode(Box<dyn FnOnce(&mut wgpu::CommandEncoder)>),
}

pub struct Stream {
    gpu: Arc<Gpu>,
    commands: Vec<Command>,
    parameters: Vec<u8>,
    parameter_buffer: Option<wgpu::Buffer>,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
    /// Once a batch has failed, nothing that the session holds can be trusted.
    broken: Option<Error>,
}

impl Stream {
    pub fn new(gpu: Arc<Gpu>) -> Self {
        Self {
            gpu,
            commands: Vec::new(),
            parameters: Vec::new(),
            parameter_buffer: None,
            in_flight: VecDeque::new(),
            broken: None,
        }
    }

    pub fn launch(
        &mut self,
        pipeline: Arc<Pipeline>,
        buffers: Buffers,
        parameters: &[u32],
        groups: [u32; 2],
    ) -> Result<()> {
        let len = size_of_val(parameters).next_multiple_of(PARAMETER_ALIGNMENT);
        if self.commands.len() >= BATCH || self.parameters.len() + len > PARAMETER_BYTES {
            self.flush()?;
        }
        let start = self.parameters.len();
        self.parameters.extend_from_slice(bytemuck::cast_slice(parameters));
        self.parameters.resize(start + len, 0);
        self.commands.push(Command::Launch {
            pipeline,
            buffers,
            parameters: [start as u64, len as u64],
            groups,
        });
        Ok(())
    }

    pub fn clear(&mut self, buffer: &wgpu::Buffer) {
        let buffer = buffer.clone();
        self.commands
            .push(Command::Encode(Box::new(move |encoder| encoder.clear_buffer(&buffer, 0, None))));
    }

    /// Copies `len` bytes. It and both offsets are multiples of four.
    pub fn copy(
        &mut self,
        (from, start): (&wgpu::Buffer, u64),
        (to, at): (&wgpu::Buffer, u64),
        len: u64,
    ) {
        let (from, to) = (from.clone(), to.clone());
        self.commands.push(Command::Encode(Box::new(move |encoder| {
            encoder.copy_buffer_to_buffer(&from, start, &to, at, len)
        })));
    }

    /// Writes `data`, after the commands so far.
    pub fn write(&mut self, buffer: &wgpu::Buffer, offset: u64, data: &[u8]) -> Result<()> {
        self.flush()?;
        self.gpu.catching(|_| self.gpu.queue.write_buffer(buffer, offset, data))?;
        // The driver holds a copy until a batch has taken it along and has run.
        self.submit()
    }

    /// Starts the commands so far.
    pub fn flush(&mut self) -> Result<()> {
        if self.commands.is_empty() {
            self.broken.clone().map_or(Ok(()), Err)
        } else {
            self.submit()
        }
    }

    /// Waits until the commands so far have run.
    pub fn finish(&mut self) -> Result<()> {
        self.flush()?;
        self.wait_for_all_but(0)
    }

    fn submit(&mut self) -> Result<()> {
        let submitted = self.broken.clone().map_or_else(|| self.hand_over(), Err);
        self.commands.clear();
        self.parameters.clear();
        self.in_flight.push_back(submitted.inspect_err(|cause| self.broken = Some(cause.clone()))?);
        self.wait_for_all_but(IN_FLIGHT)
    }

    fn wait_for_all_but(&mut self, batches: usize) -> Result<()> {
        let submission_index =
            self.in_flight.drain(..self.in_flight.len().saturating_sub(batches)).next_back();
        if submission_index.is_none() {
            return self.gpu.check_alive();
        }
        let waited = self.gpu.catching(|device| {
            device.poll(wgpu::PollType::Wait { submission_index, timeout: None })
        })?;
        waited
            .map(drop)
            .map_err(|e| Error::new(ErrorKind::Internal, format!("cannot wait for the GPU: {e}")))
    }

    fn hand_over(&mut self) -> Result<wgpu::SubmissionIndex> {
        let uniform =
            match &self.parameter_buffer {
                Some(buffer) => buffer,
                None => self.parameter_buffer.insert(self.gpu.buffer(
                    PARAMETER_BYTES as u64,
                    BufferUsages::UNIFORM | BufferUsages::COPY_DST,
                )?),
            };
        self.gpu.catching(|device| {
            if !self.parameters.is_empty() {
                self.gpu.queue.write_buffer(uniform, 0, &self.parameters);
            }
            let (mut encoder, mut pass) =
                (device.create_command_encoder(&Default::default()), None);
            for command in self.commands.drain(..) {
                match command {
                    Command::Encode(encode) => {
                        pass = None;
                        encode(&mut encoder);
                    }
                    Command::Launch {
                        pipeline,
                        buffers,
                        parameters: [offset, len],
                        groups: [x, y],
                    } => {
                        let parameters = BindingResource::Buffer(BufferBinding {
                            buffer: uniform,
                            offset,
                            size: NonZeroU64::new(len),
                        });
                        let resources = [parameters]
                            .into_iter()
                            .chain(buffers.iter().map(wgpu::Buffer::as_entire_binding));
                        let entries: SmallVec<[_; 9]> = (0..)
                            .zip(resources)
                            .map(|(binding, resource)| BindGroupEntry { binding, resource })
                            .collect();
                        let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
                            label: None,
                            layout: &pipeline.layout,
                            entries: &entries,
                        });
                        let pass = pass.get_or_insert_with(|| {
                            encoder.begin_compute_pass(&Default::default()).forget_lifetime()
                        });
                        pass.set_pipeline(&pipeline.raw);
                        pass.set_bind_group(0, &group, &[]);
                        pass.dispatch_workgroups(x, y, 1);
                    }
                }
            }
            drop(pass);
            self.gpu.queue.submit([encoder.finish()])
        })
    }
}
