//! Reductions that are made of other ops: vector norms, distances and their like.

use crate::{Dim, DimList, Result, Tensor};

/// Past this many rows, Euclidean distances come from a matmul, as in PyTorch.
const CDIST_DIRECT_ROWS: usize = 25;

impl Tensor {
    /// The square root of [`var_dim`](Self::var_dim). PyTorch's default `correction` is 1.
    pub fn std_dim(&self, dims: impl DimList, correction: usize, keepdim: bool) -> Result<Self> {
        self.steps_in_f32("std_dim", |x| {
            x.var_dim(dims, correction, keepdim)?.pow_with_subgradient(0.5)
        })
    }

    /// `log(sum(exp(x)))` over `dims`, without its overflow.
    pub fn logsumexp(&self, dims: impl DimList, keepdim: bool) -> Result<Self> {
        let dims = &dims.signed_list()[..];
        self.steps_in_f32("logsumexp", |x| {
            if x.numel() == 0 {
                return x.sum_dim(dims, keepdim)?.log();
            }
            let max = x.detach().max_dim(dims, true)?;
            let shift = max.masked_fill(&max.isinf()?, 0)?;
            let shifted = x.sub(&shift)?.exp()?.sum_dim(dims, keepdim)?.log()?;
            shifted.add(&shift.reshape(shifted.shape())?)
        })
    }

    /// PyTorch's `linalg.vector_norm`, and never a matrix norm: the `p`-norm of the elements along
    /// `dims`. `p` may be infinite, and 0 counts the elements that are not zero.
    pub fn norm(&self, p: f64, dims: impl DimList, keepdim: bool) -> Result<Self> {
        self.steps_in_f32("norm", |x| match p {
            0.0 => x.ne(0)?.sum_dim(dims, keepdim),
            1.0 => x.abs()?.sum_dim(dims, keepdim),
            2.0 => x.square()?.sum_dim(dims, keepdim)?.pow_with_subgradient(0.5),
            f64::INFINITY => x.abs()?.max_dim(dims, keepdim),
            f64::NEG_INFINITY => x.abs()?.min_dim(dims, keepdim),
            _ => {
                let sum = x.abs()?.pow_with_subgradient(p)?.sum_dim(dims, keepdim)?;
                sum.pow_with_subgradient(p.recip())
            }
        })
    }

    /// Divides by the `p`-norm along `dim`, or by `eps` if that is larger. PyTorch's default `eps`
    /// is 1e-12.
    pub fn normalize(&self, p: f64, dim: impl Dim, eps: f64) -> Result<Self> {
        self.steps_in_f32("normalize", |x| x.div(&x.norm(p, [dim], true)?.maximum(eps)?))
    }

    /// The cosine of the angle with `other` along `dim`, after broadcasting. Each norm is at least
    /// `eps`, whose default in PyTorch is 1e-8.
    pub fn cosine_similarity(&self, other: &Self, dim: impl Dim, eps: f64) -> Result<Self> {
        self.pair_in_f32("cosine_similarity", other, |a, b| {
            let shape = a.0.meta().shape.broadcast(b.shape())?;
            let unit = |x: &Self| x.expand(&*shape)?.normalize(2.0, dim, eps);
            unit(a)?.mul(&unit(b)?)?.sum_dim([dim], false)
        })
    }

    /// The `p`-norm distances, `[..., n, m]`, between the rows of `[..., n, size]` and of
    /// `[..., m, size]`. Unless `p` is 2, all `n * m * size` differences are held at once.
    pub fn cdist(&self, other: &Self, p: f64) -> Result<Self> {
        let rows = match (self.shape(), other.shape()) {
            ([.., n, size], [.., m, other_size]) if size == other_size => *n.max(m),
            _ => {
                let why = format_args!("it and {} need rows of one size", other.0.meta());
                return Err(self.misuse("cdist", why));
            }
        };
        self.pair_in_f32("cdist", other, |a, b| {
            if p != 2.0 || rows <= CDIST_DIRECT_ROWS {
                return a.unsqueeze(-2)?.sub(&b.unsqueeze(-3)?)?.norm(p, -1, false);
            }
            let squares = |x: &Self| x.square()?.sum_dim(-1, true);
            let cross = a.matmul(&b.t()?)?.mul(2)?;
            squares(a)?.add(&squares(b)?.t()?)?.sub(&cross)?.relu()?.pow_with_subgradient(0.5)
        })
    }

    /// A power whose gradient at zero is 0 where the true one is infinite.
    fn pow_with_subgradient(&self, exponent: f64) -> Result<Self> {
        let pow = |x: &Self| if exponent == 0.5 { x.sqrt() } else { x.pow(exponent) };
        if exponent >= 1.0 || !self.requires_grad() {
            return pow(self);
        }
        let is_zero = self.eq(0)?;
        pow(&self.masked_fill(&is_zero, 1)?)?.masked_fill(&is_zero, 0f64.powf(exponent))
    }
}
