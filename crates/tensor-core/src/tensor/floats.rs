//! Composites for floats: infinities and NaN, and evenly spaced or interpolated values.

use half::{bf16, f16};
use tensor_ir::Op;

use crate::{DType, Device, Error, Operand, Result, Tensor};

impl Tensor {
    /// Unlike PyTorch's, it gives only floats: `steps` of them, evenly spaced from `start` to
    /// `end`, both included.
    pub fn linspace(
        start: f64,
        end: f64,
        steps: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        if !dtype.is_float() {
            return Err(Error::invalid(format!("linspace: {dtype} is no float; use arange")));
        }
        let step = (end - start) / (steps.max(2) - 1) as f64;
        let ramp = |len, start: f64, step: f64| {
            let op = Op::Arange { len, dtype, start: start.into(), step: step.into() };
            device
                .0
                .run(op, &[], crate::ops::decompose)
                .map(Self::untracked)
                .map_err(|e| e.context("linspace"))
        };
        // Each half counts from its own end, so both ends are exact.
        Self::cat(
            &[ramp(steps.div_ceil(2), start, step)?, ramp(steps / 2, end, -step)?.flip(0)?],
            0,
        )
    }

    /// `self + weight * (end - self)`, which is exact where `weight` is 0 or 1.
    pub fn lerp<'a>(&self, end: &Self, weight: impl Into<Operand<'a>>) -> Result<Self> {
        self.pair_in_f32("lerp", end, |start, end| {
            let weight = weight.into().to_tensor(start)?.upcast()?;
            let span = end.sub(start)?;
            let from_start = start.add(&span.mul(&weight)?)?;
            let from_end = end.add(&span.mul(&weight.sub(1)?)?)?;
            weight.lt(0.5)?.where_cond(&from_start, &from_end)
        })
    }

    /// Where the element is infinite, of either sign.
    pub fn isinf(&self) -> Result<Self> {
        if !self.dtype().is_float() {
            return Self::zeros(self.shape(), DType::Bool, &self.device());
        }
        self.detach().abs()?.eq(f64::INFINITY)
    }

    /// Where the element is neither infinite nor NaN.
    pub fn isfinite(&self) -> Result<Self> {
        self.isinf()?.logical_or(&self.isnan()?)?.logical_not()
    }

    /// Replaces NaN and the infinities. An infinity with no replacement becomes the dtype's largest
    /// or lowest number.
    pub fn nan_to_num(&self, nan: f64, posinf: Option<f64>, neginf: Option<f64>) -> Result<Self> {
        let largest = match self.dtype() {
            DType::F64 => f64::MAX,
            DType::F32 => f32::MAX.into(),
            DType::F16 => f16::MAX.into(),
            DType::BF16 => bf16::MAX.into(),
            _ => return Ok(self.clone()),
        };
        self.masked_fill(&self.isnan()?, nan)?
            .masked_fill(&self.eq(f64::INFINITY)?, posinf.unwrap_or(largest))?
            .masked_fill(&self.eq(f64::NEG_INFINITY)?, neginf.unwrap_or(-largest))
    }

    /// Runs the steps of the float composite `op` in at least `f32`, and rounds the result once.
    pub(super) fn steps_in_f32(
        &self,
        op: &str,
        steps: impl FnOnce(&Self) -> Result<Self>,
    ) -> Result<Self> {
        if !self.dtype().is_float() {
            return Err(self.misuse(op, "it takes floats; convert with to_dtype"));
        }
        steps(&self.clone().upcast()?).map_err(|e| e.context(op))?.to_dtype(self.dtype())
    }

    /// As [`steps_in_f32`](Self::steps_in_f32), for two tensors of one dtype.
    pub(super) fn pair_in_f32(
        &self,
        op: &str,
        other: &Self,
        steps: impl FnOnce(&Self, &Self) -> Result<Self>,
    ) -> Result<Self> {
        if self.dtype() != other.dtype() {
            let why = format_args!("{} has another dtype; cast one of them", other.0.meta());
            return Err(self.misuse(op, why));
        }
        self.steps_in_f32(op, |x| steps(x, &other.clone().upcast()?))
    }
}
