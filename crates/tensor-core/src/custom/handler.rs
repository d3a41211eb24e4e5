//! The server's side of a custom op.

use std::fmt;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tensor_compute::{Backend, CustomHandler};
use tensor_ir::Meta;

use crate::{Device, Error, Result, Tensor, TensorSpec};

type Rule = Box<dyn Fn(&[TensorSpec], &[u8]) -> Result<Vec<TensorSpec>> + Send + Sync>;
type Handler = Box<dyn Fn(&Device, &[Tensor], &[u8]) -> Result<Vec<Tensor>> + Send + Sync>;

/// An op for [`RemoteServer::with_custom_op`](crate::RemoteServer::with_custom_op), which clients
/// call through a [`CustomOpClient`](crate::CustomOpClient).
pub struct CustomOp {
    name: String,
    rule: Rule,
    handler: Handler,
}

impl CustomOp {
    /// An op called `name`, whose arguments are an `A`.
    ///
    /// `rule` says what it makes from such inputs, or why it does not take them. Only then does
    /// `handler` run, on the calling session's thread. It gets copies of the inputs, on a session
    /// of its own on the same hardware, and can use any tensor op or read them.
    pub fn new<A: DeserializeOwned>(
        name: &str,
        rule: impl Fn(&[TensorSpec], A) -> Result<Vec<TensorSpec>> + Send + Sync + 'static,
        handler: impl Fn(&Device, &[Tensor], A) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            rule: Box::new(move |inputs, arguments| rule(inputs, decode(arguments)?)),
            handler: Box::new(move |device, inputs, arguments| {
                handler(device, inputs, decode(arguments)?)
            }),
        }
    }
}

fn decode<A: DeserializeOwned>(arguments: &[u8]) -> Result<A> {
    match postcard::take_from_bytes(arguments) {
        Ok((arguments, [])) => Ok(arguments),
        _ => Err(Error::invalid(format!("its arguments are not a {}", std::any::type_name::<A>()))),
    }
}

impl CustomHandler for CustomOp {
    fn name(&self) -> &str {
        &self.name
    }

    fn outputs(&self, inputs: &[Meta], arguments: &[u8]) -> Result<Vec<Meta>> {
        let inputs: Vec<_> =
            inputs.iter().map(|meta| TensorSpec::new(&*meta.shape, meta.dtype)).collect();
        (self.rule)(&inputs, arguments)?
            .iter()
            .map(|spec| Meta::new(spec.shape(), spec.dtype()))
            .collect()
    }

    fn run(
        &self,
        backend: &Backend,
        inputs: Vec<(Meta, Bytes)>,
        arguments: &[u8],
    ) -> Result<Vec<(Meta, Bytes)>> {
        let device = Device::from_backend(backend.info().name(), backend.clone());
        let inputs = inputs
            .into_iter()
            .map(|(meta, bytes)| device.0.create(meta, bytes).map(Tensor::untracked));
        let outputs = (self.handler)(&device, &inputs.collect::<Result<Vec<_>>>()?, arguments)?;
        let read = |output: Tensor| match output.read_chunks().wait()? {
            mut whole if whole.len() == 1 => Ok((*output.0.meta(), whole.remove(0))),
            chunks => Ok((*output.0.meta(), chunks.concat().into())),
        };
        outputs.into_iter().map(read).collect()
    }
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CustomOp").field(&self.name).finish()
    }
}
