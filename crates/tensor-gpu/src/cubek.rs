//! Calls cubek's routines on our buffers.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cubecl::prelude::*;
use tensor_ir::{Error, ErrorKind, Result};

use crate::context::Context;
use crate::pool::ALIGNMENT;
use crate::runtime::root_cause;
use crate::view::View;

/// One launch of a routine.
pub struct Call<'a> {
    /// The routine, and all that cubek's choice of a kernel for it depends on.
    pub kernel: String,
    pub out: &'a View,
    /// In multiply-adds.
    pub work: u64,
    pub uses_tensor_cores: bool,
}

pub fn refusal(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("cubek refused it: {}", root_cause(cause)))
}

impl View {
    /// Whether it starts where cubek can bind it.
    pub fn is_bindable(&self) -> bool {
        self.place().is_ok_and(|(_, offset)| {
            (offset * self.dtype.size()).is_multiple_of(ALIGNMENT as usize)
        })
    }

    /// It must be [bindable](Self::is_bindable).
    #[allow(unsafe_code, reason = "cubecl leaves a tensor's bounds to its caller")]
    pub fn binding(&self) -> Result<TensorBinding> {
        let (buffer, offset) = self.place()?;
        if !self.is_bindable() {
            return Err(refusal("a tensor is not aligned"));
        }
        let buffer = buffer.clone().offset_start((offset * self.dtype.size()) as u64);
        // SAFETY: a view lies within its buffer.
        Ok(unsafe {
            TensorBinding::from_raw_parts(buffer, self.layout.strides().into(), self.dims().into())
        })
    }
}

impl Context {
    /// Makes a call of cubek. That it refuses the problem, panics, or has a kernel that does not
    /// compile are all errors, after which another routine may write `out`.
    pub fn call_cubek<E: Debug>(
        &mut self,
        call: Call,
        launch: impl FnOnce(&Client) -> Result<(), E> + Send,
    ) -> Result<()> {
        self.launch_held()?;
        self.stop.check()?;
        let gpu = self.gpu.clone();
        let id = KernelId::new::<Call>().info(call.kernel);
        let is_new = !gpu.has_kernel(&id);
        if is_new && !gpu.has_room_for_kernels() {
            return Err(refusal("the device keeps no more kernels"));
        }
        let out = call.out.place()?.0;
        // On cubecl's own thread, a panic of its compiler comes back here too.
        let attempt = |client: &Client| match catch_unwind(AssertUnwindSafe(|| launch(client))) {
            Ok(Ok(())) => client.check([out]).map_err(refusal),
            Ok(Err(cause)) => Err(refusal(format_args!("{cause:?}"))),
            Err(_) => Err(refusal("it panicked")),
        };
        let outcome = gpu.runtime.call(|client| client.exclusive(|| attempt(client)))?;
        outcome.inspect_err(|_| call.out.storage.is_spoilt.set(true))?;
        if is_new {
            gpu.add_kernel(id);
            self.counts.compilations += 1;
        }
        self.counts.launches += 1;
        self.counts.tensor_core_launches += u64::from(call.uses_tensor_cores);
        let gain = if call.uses_tensor_cores { gpu.features.tensor_core_gain() } else { 1 };
        self.queued(call.work / gain)
    }
}
