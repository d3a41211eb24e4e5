//! Making tensors: from data, from constants and from random numbers.

use std::io::Read;

use bytes::Bytes;
use tensor_compute::Request;
use tensor_ir::{Dims, Meta, Op, RandomOp};

use crate::ops::decompose;
use crate::{DType, Device, Element, Error, ErrorKind, Result, Scalar, Tensor};

const _: () = assert!(cfg!(target_endian = "little"), "elements are sent as they lie in memory");

/// Lends a vector's memory to the queue, so that it is not copied on this side.
struct Elements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    /// A tensor of `values`, in row-major order.
    pub fn from_vec<T: Element>(
        values: Vec<T>,
        shape: impl AsRef<[usize]>,
        device: &Device,
    ) -> Result<Self> {
        let meta = Meta::new(shape.as_ref(), T::DTYPE).map_err(|e| e.context("from_vec"))?;
        let (given, needed) = (values.len(), meta.shape.numel());
        if given != needed {
            return Err(Error::invalid(format!(
                "from_vec: {meta} takes {needed} values, not {given}"
            )));
        }
        device.0.create(meta, Bytes::from_owner(Elements(values))).map(Self::untracked)
    }

    /// A tensor of a copy of `values`, in row-major order.
    pub fn from_slice<T: Element>(
        values: &[T],
        shape: impl AsRef<[usize]>,
        device: &Device,
    ) -> Result<Self> {
        Self::from_vec(values.to_vec(), shape, device)
    }

    /// A tensor of the next bytes of `reader`, which are row-major and little-endian.
    ///
    /// They are sent as they are read, so this process holds only a few MiB of them at once.
    pub fn from_reader(
        mut reader: impl Read,
        shape: impl AsRef<[usize]>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let meta = Meta::new(shape.as_ref(), dtype).map_err(|e| e.context("from_reader"))?;
        let mut next = |len: u64| {
            let mut chunk = vec![0; len as usize];
            let failed = |e| {
                Error::new(
                    ErrorKind::Io,
                    format!("cannot read the {} bytes of {meta}: {e}", meta.bytes()),
                )
            };
            reader.read_exact(&mut chunk).map(|()| Bytes::from(chunk)).map_err(failed)
        };
        let (total, chunk) = (meta.bytes(), Request::CHUNK as u64);
        if total <= chunk {
            return device.0.create(meta, next(total)?).map(Self::untracked);
        }
        let mut upload = device.0.upload(meta)?;
        for start in (0..total).step_by(Request::CHUNK) {
            upload.write(next(chunk.min(total - start))?)?;
        }
        upload.finish().map(Self::untracked)
    }

    /// A tensor whose every element is `value`.
    pub fn full(
        shape: impl AsRef<[usize]>,
        value: impl Into<Scalar>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        device
            .0
            .run(
                Op::Full { dims: shape.as_ref().into(), dtype, value: value.into() },
                &[],
                decompose,
            )
            .map(Self::untracked)
    }

    /// A tensor of zeros.
    pub fn zeros(shape: impl AsRef<[usize]>, dtype: DType, device: &Device) -> Result<Self> {
        Self::full(shape, 0, dtype, device)
    }

    /// A tensor of ones.
    pub fn ones(shape: impl AsRef<[usize]>, dtype: DType, device: &Device) -> Result<Self> {
        Self::full(shape, 1, dtype, device)
    }

    /// A tensor of `value` with this one's shape, dtype and device.
    pub fn full_like(&self, value: impl Into<Scalar>) -> Result<Self> {
        Self::full(self.shape(), value, self.dtype(), &self.device())
    }

    /// Zeros with this tensor's shape, dtype and device.
    pub fn zeros_like(&self) -> Result<Self> {
        self.full_like(0)
    }

    /// Ones with this tensor's shape, dtype and device.
    pub fn ones_like(&self) -> Result<Self> {
        self.full_like(1)
    }

    /// The numbers from `start` up to but without `end`, `step` apart.
    pub fn arange<S: Into<Scalar>>(
        start: S,
        end: S,
        step: S,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let (start, end, step) = (start.into(), end.into(), step.into());
        let len = match (start, end, step) {
            (
                Scalar::Int { value: start },
                Scalar::Int { value: end },
                Scalar::Int { value: step @ (..=-1 | 1..) },
            ) => {
                let span = (i128::from(end) - i128::from(start)) * i128::from(step.signum());
                (span.max(0) as u128).div_ceil(step.unsigned_abs().into()) as f64
            }
            _ => ((end.to_f64() - start.to_f64()) / step.to_f64()).ceil(),
        };
        if !len.is_finite() {
            return Err(Error::invalid(format!(
                "arange: steps of {step} never lead from {start} to {end}"
            )));
        }
        device
            .0
            .run(Op::Arange { len: len as usize, dtype, start, step }, &[], decompose)
            .map(Self::untracked)
    }

    /// Random numbers, uniform on `[0, 1)`. See [`Device::manual_seed`].
    pub fn rand(shape: impl AsRef<[usize]>, dtype: DType, device: &Device) -> Result<Self> {
        Self::random(RandomOp::Uniform, shape.as_ref().into(), dtype, device)
    }

    /// Random numbers from the standard normal distribution. See [`Device::manual_seed`].
    pub fn randn(shape: impl AsRef<[usize]>, dtype: DType, device: &Device) -> Result<Self> {
        Self::random(RandomOp::Normal, shape.as_ref().into(), dtype, device)
    }

    /// The uniform `f32` numbers that `seed` gives after `drawn` others. The device's own generator
    /// is left as it is.
    #[doc(hidden)]
    pub fn rand_from(
        seed: u64,
        drawn: u64,
        shape: impl AsRef<[usize]>,
        device: &Device,
    ) -> Result<Self> {
        let (op, dims) = (RandomOp::Uniform, shape.as_ref().into());
        let op = Op::Random { op, dims, dtype: DType::F32, seed, counter: drawn };
        device.0.run(op, &[], decompose).map(Self::untracked)
    }

    fn random(op: RandomOp, dims: Dims, dtype: DType, device: &Device) -> Result<Self> {
        let (seed, counter) =
            device.0.draw(dims.iter().fold(1, |count, size| count.wrapping_mul(*size as u64)));
        device
            .0
            .run(Op::Random { op, dims, dtype, seed, counter }, &[], decompose)
            .map(Self::untracked)
    }
}

impl Device {
    /// Sets `count` of the generator's numbers aside, and gives what [`Tensor::rand_from`] takes
    /// for the first of them.
    #[doc(hidden)]
    pub fn reserve_random(&self, count: u64) -> (u64, u64) {
        self.0.draw(count)
    }
}
