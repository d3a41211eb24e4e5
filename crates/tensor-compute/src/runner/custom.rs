//! Runs a custom op, between its inputs' bytes and its outputs'.

use bytes::Bytes;
use tensor_ir::{CustomCall, Error, ErrorKind, Meta, Result};

use super::read::counted_bytes;
use super::{Runner, guarded};
use crate::{ComputeServer, MemoryBudget};

impl<S: ComputeServer> Runner<S> {
    /// Takes the runner's inputs, which are `inputs`, and pushes outputs that are `expected`.
    #[cold]
    pub(super) fn call(
        &mut self,
        call: &CustomCall,
        inputs: &[Meta],
        expected: &[Meta],
    ) -> Result<()> {
        let differs = |who: &str, metas: &[Meta]| {
            let list =
                |metas: &[Meta]| metas.iter().map(Meta::to_string).collect::<Vec<_>>().join(", ");
            Error::invalid(format!(
                "its {who} gives ({}), and the caller expects ({})",
                list(metas),
                list(expected)
            ))
        };
        let run = || {
            let Some(handler) = self.backend.custom.get(&call.name).cloned() else {
                let known: Vec<_> = self.backend.custom.keys().collect();
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    format!("the device has no such op, only {known:?}"),
                ));
            };
            let ruled = handler.outputs(inputs, &call.arguments)?;
            if ruled != expected {
                return Err(differs("rule", &ruled));
            }
            let budget = self.backend.budget();
            let read = |(meta, tensor): (&Meta, S::Tensor)| {
                Ok((*meta, read_input(&mut self.server, &tensor, meta, budget)?))
            };
            let inputs =
                inputs.iter().zip(self.inputs.drain(..)).map(read).collect::<Result<_>>()?;
            let (made, bytes): (Vec<_>, Vec<_>) =
                handler.run(&self.backend, inputs, &call.arguments)?.into_iter().unzip();
            if made != expected {
                return Err(differs("handler", &made));
            }
            for (meta, bytes) in made.iter().zip(bytes) {
                let live = self.create(&meta.shape, meta.dtype, Some(&bytes))?;
                self.outputs.push(live.tensor);
            }
            Ok(())
        };
        guarded(run).map_err(|cause| cause.context(format_args!("custom op {:?}", call.name)))
    }
}

/// An input's bytes, which count against `budget` as those of a client's read do.
fn read_input<S: ComputeServer>(
    server: &mut S,
    tensor: &S::Tensor,
    meta: &Meta,
    budget: &MemoryBudget,
) -> Result<Bytes> {
    if !server.has_async_reads() {
        return server.read(tensor);
    }
    let counted = budget.reserve_on_host(meta.bytes()).map_err(|cause| cause.context("read"))?;
    Ok(counted_bytes(server.read(tensor)?, counted))
}
