//! Hands each op to its kernel.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::{SmallVec, smallvec};
use tensor_compute::{ComputeServer, Counters, SharedData};
use tensor_ir::{CheckedOp, Error, ErrorKind, Layout, Meta, Op, Result};

use crate::context::Context;
use crate::faults::PendingError;
use crate::fusion::{Inputs, Node};
use crate::kernels::{
    attention, copy, elementwise, index, matmul, order, quantized, reduce, rowwise, window,
};
use crate::view::{SharedStorage, View};

#[derive(Clone)]
pub struct GpuTensor {
    node: Rc<Node>,
    pending: PendingError,
}

impl ComputeServer for Context {
    type Tensor = GpuTensor;

    fn empty(&mut self, meta: &Meta) -> Result<GpuTensor> {
        self.gpu.check_alive()?;
        Ok(GpuTensor {
            node: Node::stored(*meta, self.zeros(&meta.shape, meta.dtype)?),
            pending: PendingError::default(),
        })
    }

    fn write(&mut self, tensor: &mut GpuTensor, offset: u64, data: &[u8]) -> Result<()> {
        let view = self.materialize(&tensor.node)?;
        self.upload(&view, offset, data)
    }

    fn read(&mut self, tensor: &GpuTensor) -> Result<Bytes> {
        let bytes = self.materialize(&tensor.node).and_then(|view| self.download(&view));
        tensor.pending.check().and(bytes)
    }

    fn execute(
        &mut self,
        checked: &CheckedOp,
        inputs: &mut Vec<GpuTensor>,
        outputs: &mut Vec<GpuTensor>,
    ) -> Result<()> {
        self.gpu.check_alive()?;
        if self.faults.is_full() {
            self.fetch(Vec::new())?;
        }
        inputs.iter().for_each(|input| self.faults.inherit(&input.pending));
        let made = self.nodes(
            checked.op(),
            inputs.drain(..).map(|input| input.node).collect(),
            checked.outputs(),
        );
        let pending = self.faults.take();
        outputs.extend(made?.into_iter().map(|node| GpuTensor { node, pending: pending.clone() }));
        Ok(())
    }

    fn share(&mut self, tensor: &mut GpuTensor) -> Option<Arc<SharedData>> {
        let view = self.materialize(&tensor.node).ok()?;
        // All sessions have one queue, so their commands come after the writes.
        self.stream.flush().ok()?;
        Some(view.storage.share())
    }

    fn adopt(&mut self, shared: Arc<SharedData>, meta: &Meta) -> Option<GpuTensor> {
        self.gpu.check_alive().ok()?;
        let view = shared.downcast::<SharedStorage>().ok()?.view(meta, &self.budget).ok()?;
        Some(GpuTensor { node: Node::stored(*meta, view), pending: PendingError::default() })
    }

    fn flush(&mut self) {
        // A batch that fails breaks the stream, so the next read says why.
        let _ = self.stream.flush();
    }

    fn sync(&mut self) -> Result<()> {
        self.materialize_all();
        self.fetch(Vec::new())?;
        self.faults.first_failure.take().map_or(Ok(()), Err)
    }

    fn settle(&mut self) {
        self.materialize_all();
    }

    fn counters(&self, counters: &mut Counters) {
        counters.push(Counters::COPIES, self.counts.copies);
        counters.push(Counters::LAUNCHES, self.counts.launches);
        counters.push(Counters::COMPILATIONS, self.counts.compilations);
    }
}

impl Context {
    fn nodes(
        &mut self,
        op: &Op,
        inputs: Inputs,
        metas: &[Meta],
    ) -> Result<SmallVec<[Rc<Node>; 2]>> {
        let out = metas[0];
        // No kernel has to think about an empty output.
        if out.shape.contains(&0) {
            return metas
                .iter()
                .map(|meta| Ok(Node::stored(*meta, self.allocate(&meta.shape, meta.dtype)?)))
                .collect();
        } else if matches!(op, Op::Full { value, .. } if value.to_f64().to_bits() == 0)
            && out.bytes() > self.gpu.buffer_limit
        {
            // A loader fills such a weight a slab at a time.
            return Ok(smallvec![Node::stored(out, self.zeros(&out.shape, out.dtype)?)]);
        } else if elementwise::is_fusible(op, out.dtype) {
            return Ok(smallvec![self.defer(op.clone(), inputs, out)?]);
        }
        let views = inputs
            .iter()
            .map(|input| self.materialize(input))
            .collect::<Result<SmallVec<[_; 4]>>>()?;
        // A bias and a residual are likely to follow, and can join its kernel.
        if matches!(op, Op::Matmul { .. }) && matmul::is_thin(&out) {
            return Ok(smallvec![self.defer(op.clone(), inputs, out)?]);
        }
        // An input in its last use is now held by its view alone.
        drop(inputs);
        let made: SmallVec<[_; 2]> = match op {
            Op::Sort { dim, descending, k } => {
                order::sort(self, &views[0], *dim, *descending, *k)?.into()
            }
            _ => smallvec![run(self, op, &views, &out)?],
        };
        Ok(metas.iter().zip(made).map(|(meta, view)| Node::stored(*meta, view)).collect())
    }
}

fn run(cx: &mut Context, op: &Op, inputs: &[View], out: &Meta) -> Result<View> {
    match (op, inputs) {
        (Op::Binary { .. } | Op::BinaryScalar { .. }, _) => {
            elementwise::divide(cx, op, inputs, out)
        }
        (Op::Reshape { dims }, [x]) => match x.layout.reshape(dims) {
            Some(layout) => Ok(x.with(layout)),
            None => Ok(copy::pack(cx, x)?.with(Layout::packed(dims))),
        },
        (Op::Permute { order }, [x]) => Ok(x.with(x.layout.permute(order.iter().copied()))),
        (Op::Expand { dims }, [x]) => Ok(x.expand(dims)),
        (Op::Slice { dim, start, len, step }, [x]) => {
            Ok(x.with(x.layout.slice(*dim, *start, *len, *step)))
        }
        (Op::Contiguous, [x]) if x.is_packed() => Ok(x.clone()),
        (Op::Contiguous, [x]) => copy::pack(cx, x),
        (Op::SliceAssign { starts }, [x, source]) => copy::slice_assign(cx, x, source, starts),
        (Op::SliceAssignAt { dim }, [x, source, at]) => copy::assign_at(cx, x, source, at, *dim),
        (Op::Concat { dim }, parts) => copy::concat(cx, parts, *dim, out),
        (Op::Pad { before, value, .. }, [x]) => {
            let padded = elementwise::full(cx, *value, out)?;
            copy::slice_assign(cx, &padded, x, before)
        }
        (Op::Gather { dim }, [x, at]) => index::gather(cx, x, at, *dim),
        (Op::IndexSelect { dim }, [x, at]) => index::select(cx, x, at, *dim),
        (Op::Scatter { op: tensor_ir::ScatterOp::Add, dim }, [x, at, source]) => {
            index::scatter_add(cx, x, at, source, *dim)
        }
        (Op::Reduce { op, dims, .. }, [x]) => reduce::reduce(cx, *op, x, *dims, out),
        (Op::ArgReduce { op, dim, .. }, [x]) => order::arg_reduce(cx, *op, x, *dim, out),
        (Op::Cumsum { dim }, [x]) => {
            Ok(reduce::cumsum(cx, &x.rows_along(*dim), out.dtype)?.rows_back_to(*dim))
        }
        (Op::Softmax { op, dim }, [x]) => rowwise::softmax(cx, *op, x, *dim),
        (Op::Norm { op, eps }, [x, weight, bias @ ..]) => {
            rowwise::norm(cx, *op, x, weight, bias.first(), *eps)
        }
        (Op::Rope { interleaved }, [x, cos, sin]) => rowwise::rope(cx, x, cos, sin, *interleaved),
        (Op::Matmul { .. }, [a, b]) => matmul::matmul(cx, a, b, &[], out),
        (Op::Quantize { format }, [x]) => quantized::quantize(cx, x, *format, out),
        (Op::Dequantize { format }, [x]) => quantized::dequantize(cx, x, *format, out),
        (Op::QuantizedMatmul { format }, [a, blocks]) => {
            quantized::matmul(cx, a, blocks, *format, out)
        }
        (Op::Attention { params }, [q, k, v, rest @ ..]) => {
            let tensor_ir::AttentionParams { scale, causal, masked, positioned, .. } = params;
            let visible = attention::Visible {
                causal: *causal,
                mask: rest.first().filter(|_| *masked),
                position: rest.last().filter(|_| *positioned),
            };
            attention::attention(cx, [q, k, v], visible, *scale)
        }
        (Op::Conv2d { params }, [x, weight, bias @ ..]) => {
            let tensor_ir::ConvParams { stride, padding, dilation, groups, .. } = params;
            window::conv2d(
                cx,
                [x, weight],
                bias.first(),
                [*stride, *padding, *dilation],
                *groups,
                out,
            )
        }
        (Op::Pool2d { op, window }, [x]) => window::pool2d(cx, *op, x, window, out),
        _ => Err(Error::new(ErrorKind::Unsupported, "the GPU backend has no such kernel")),
    }
}
