//! Hands each op to its kernel.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use tensor_compute::{ComputeServer, Counters, SharedData, StopFlag};
use tensor_ir::{CheckedOp, DType, Error, ErrorKind, Meta, Op, Result};

use crate::buffer::{Buffer, SharedBuffer};
use crate::context::Context;
use crate::kernels::elementwise::Operand;
use crate::kernels::{
    attention, conv, copy, create, elementwise, index, matmul, pool, quantized, reduce, rowwise,
    sort,
};
use crate::lane::{with_lane, with_real};
use crate::tensor::{CpuTensor, View};

const _: () = assert!(cfg!(target_endian = "little"), "buffers hold the wire's bytes as they are");

/// Bytes of a buffer that a read still holds, which keeps anything from overwriting them.
struct Pinned(Arc<Buffer>, Range<usize>);

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes()[self.1.clone()]
    }
}

impl ComputeServer for Context {
    type Tensor = CpuTensor;

    fn set_stop_flag(&mut self, stop: StopFlag) {
        self.stop = stop;
    }

    fn empty(&mut self, meta: &Meta) -> Result<CpuTensor> {
        self.zeros(meta)
    }

    fn write(&mut self, tensor: &mut CpuTensor, offset: u64, data: &[u8]) -> Result<()> {
        let is_bool = tensor.dtype == DType::Bool;
        let bytes = tensor.exclusive().ok_or_else(|| Error::invalid("the tensor is in use"))?;
        let bytes = &mut bytes[offset as usize..][..data.len()];
        bytes.copy_from_slice(data);
        if is_bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(())
    }

    fn read(&mut self, tensor: &CpuTensor) -> Result<Bytes> {
        let View { buffer, layout, dtype } = &*copy::contiguous(self, tensor)?;
        let start = layout.offset * dtype.size();
        Ok(Bytes::from_owner(Pinned(buffer.clone(), start..start + layout.numel() * dtype.size())))
    }

    fn execute(
        &mut self,
        checked: &CheckedOp,
        inputs: &mut Vec<CpuTensor>,
        outputs: &mut Vec<CpuTensor>,
    ) -> Result<()> {
        match (checked.op(), checked.outputs()) {
            // No kernel has to think about an empty output.
            (_, metas) if metas.iter().all(|meta| meta.shape.contains(&0)) => {
                for meta in metas {
                    outputs.push(self.zeros(meta)?);
                }
            }
            (Op::Sort { dim, descending, k }, [values, _]) => {
                let x = &inputs[0];
                let order =
                    with_lane!(x.dtype, C => sort::order::<C>(self, x, *dim, *descending, *k))?;
                outputs.extend([index::gather(self, x, &order, *dim, values)?, order]);
            }
            (op, metas) => outputs.push(run(self, op, inputs, &metas[0])?),
        }
        Ok(())
    }

    fn share(&mut self, tensor: &mut CpuTensor) -> Option<Arc<SharedData>> {
        let (shared, held) = SharedBuffer::new(tensor.buffer.clone())?;
        *tensor = CpuTensor::new(held, tensor.dims(), tensor.dtype);
        Some(shared)
    }

    fn adopt(&mut self, shared: Arc<SharedData>, meta: &Meta) -> Option<CpuTensor> {
        let held = self.allocator.adopt(shared.downcast().ok()?)?;
        Some(CpuTensor::new(held, &meta.shape, meta.dtype))
    }

    fn counters(&self, counters: &mut Counters) {
        counters.push(Counters::COPIES, self.copies.load(Ordering::Relaxed));
    }
}

fn run(cx: &Context, op: &Op, inputs: &mut [CpuTensor], out: &Meta) -> Result<CpuTensor> {
    let dtype = inputs.first().map_or(out.dtype, |first| first.dtype);
    let made = match (op, inputs) {
        (Op::Unary { op }, [x]) => elementwise::unary(cx, *op, x, out),
        (Op::Binary { op }, [a, b]) => elementwise::binary(cx, *op, a, b, out),
        (Op::BinaryScalar { op, scalar, reversed }, [x]) => {
            elementwise::binary_scalar(cx, *op, x, *scalar, *reversed, out)
        }
        (Op::Compare { op }, [a, b]) => elementwise::compare(cx, *op, a, Operand::Tensor(b), out),
        (Op::CompareScalar { op, scalar }, [x]) => {
            elementwise::compare(cx, *op, x, Operand::Scalar(*scalar), out)
        }
        (Op::Where, [a, b, condition]) => {
            with_lane!(dtype, C => elementwise::select::<C>(cx, a, b, condition, out))
        }
        (Op::Cast { dtype }, [x]) => elementwise::cast(cx, x, *dtype),

        (Op::Full { value, .. }, []) => create::full(cx, *value, out),
        (Op::Arange { start, step, .. }, []) => create::arange(cx, *start, *step, out),
        (Op::Random { op, seed, counter, .. }, []) => {
            with_real!(dtype, C => create::random::<C>(cx, *op, *seed, *counter, out))
        }

        (Op::Reshape { dims }, [x]) => copy::reshape(cx, x, dims),
        (Op::Permute { order }, [x]) => Ok(x.view(x.layout.permute(order.iter().copied()))),
        (Op::Expand { dims }, [x]) => Ok(x.view(x.layout.expand(dims))),
        (Op::Slice { dim, start, len, step }, [x]) => {
            Ok(x.view(x.layout.slice(*dim, *start, *len, *step)))
        }
        (Op::Contiguous, [x]) if x.is_packed() => Ok(x.clone()),
        (Op::Contiguous, [x]) => copy::pack(cx, x),
        (Op::SliceAssign { starts }, [x, source]) => copy::slice_assign(cx, x, source, starts),
        (Op::SliceAssignAt { dim }, [x, source, at]) => copy::assign_at(cx, x, source, at, *dim),
        (Op::Concat { dim }, parts) => copy::concat(cx, parts, *dim, out),
        (Op::Pad { before, value, .. }, [x]) => {
            copy::slice_assign(cx, &mut create::full(cx, *value, out)?, x, before)
        }

        (Op::Gather { dim }, [x, at]) => index::gather(cx, x, at, *dim, out),
        (Op::IndexSelect { dim }, [x, at]) => index::select(cx, x, at, *dim, out),
        (Op::ScatterAdd { dim }, [x, at, source]) => index::scatter_add(cx, x, at, source, *dim),

        (Op::Reduce { op, dims, .. }, [x]) => {
            with_lane!(dtype, C => reduce::reduce::<C>(cx, *op, x, *dims, out))
        }
        (Op::ArgReduce { op, dim, .. }, [x]) => {
            with_lane!(dtype, C => reduce::arg_reduce::<C>(cx, *op, x, *dim, out))
        }
        (Op::Cumsum { dim }, [x]) => with_lane!(dtype, C => rowwise::cumsum::<C>(cx, x, *dim)),
        (Op::Softmax { op, dim }, [x]) => {
            with_real!(dtype, C => rowwise::softmax::<C>(cx, *op, x, *dim))
        }
        (Op::Norm { op, eps }, [x, weight, bias @ ..]) => {
            with_real!(dtype, C => rowwise::norm::<C>(cx, *op, x, weight, bias.first(), *eps))
        }
        (Op::Rope { interleaved }, [x, cos, sin]) => {
            with_real!(dtype, C => rowwise::rope::<C>(cx, x, cos, sin, *interleaved))
        }

        (Op::Matmul, [a, b]) => matmul::matmul(cx, a, b, out),
        (Op::Quantize { format }, [x]) => quantized::quantize(cx, x, *format, out),
        (Op::Dequantize { format }, [x]) => quantized::dequantize(cx, x, *format, out),
        (Op::QuantizedMatmul { format }, [a, blocks]) => {
            quantized::matmul(cx, a, blocks, *format, out)
        }
        (Op::Attention { scale, causal, masked, positioned }, [q, k, v, rest @ ..]) => {
            let position = rest.last().filter(|_| *positioned).map(index::position);
            let visible = attention::Visible {
                causal_from: causal.then(|| position.unwrap_or(Ok(0))).transpose()?,
                mask: rest.first().filter(|_| *masked),
            };
            attention::attention(cx, [q, k, v], visible, *scale, out)
        }
        (Op::Conv2d { stride, padding, dilation, groups }, [x, weight, bias @ ..]) => {
            let geometry = conv::Geometry {
                stride: *stride,
                padding: *padding,
                dilation: *dilation,
                groups: *groups,
            };
            with_real!(dtype, C => conv::conv2d::<C>(cx, x, weight, bias.first(), &geometry, out))
        }
        (Op::Pool2d { op, window }, [x]) => {
            with_real!(dtype, C => pool::pool2d::<C>(cx, *op, x, Some(window), out))
        }
        (Op::AdaptivePool2d { op, .. }, [x]) => {
            with_real!(dtype, C => pool::pool2d::<C>(cx, *op, x, None, out))
        }
        _ => Err(Error::new(ErrorKind::Unsupported, "the CPU backend has no such kernel")),
    }?;
    // Kernels that work on whole rows leave their result in its lane type.
    if made.dtype == out.dtype { Ok(made) } else { elementwise::cast(cx, &made, out.dtype) }
}
