//! One model on several devices, each with a part of the batch.

use std::ops::Range;

use tensor_core::{Error, Result, Tensor};

use crate::{Module, Parameter, all_reduce, broadcast};

/// Replicas of one model on several devices, which stay the same as they are trained.
///
/// Give each replica its own optimizer. Each keeps its own running statistics.
#[derive(Debug)]
pub struct DataParallel<M> {
    replicas: Vec<M>,
    /// Each parameter, as every replica has it.
    parameters: Vec<Vec<Parameter>>,
}

impl<M: Module> DataParallel<M> {
    /// Joins `replicas`, and gives them all the first one's weights.
    pub fn new(replicas: Vec<M>) -> Result<Self> {
        let lists: Vec<_> = replicas.iter().map(Module::named_parameters).collect();
        let first =
            lists.first().ok_or_else(|| Error::invalid("data parallel: there is no replica"))?;
        let outline =
            |list: &[(String, Parameter)]| {
                Vec::from_iter(list.iter().map(|(name, it)| {
                    (name.clone(), it.value().shape().to_vec(), it.is_trainable())
                }))
            };
        if let Some(other) = lists.iter().position(|list| outline(list) != outline(first)) {
            return Err(Error::invalid(format!(
                "data parallel: replica {other} has other parameters than the first"
            )));
        }
        let parameters: Vec<Vec<_>> = (0..first.len())
            .map(|at| lists.iter().map(|list| list[at].1.clone()).collect())
            .collect();
        for copies in &parameters {
            let devices: Vec<_> = copies[1..].iter().map(|copy| copy.value().device()).collect();
            copies[1..]
                .iter()
                .zip(broadcast(&copies[0].value().detach(), &devices)?)
                .try_for_each(|(copy, value)| copy.set(&value))?;
        }
        Ok(Self { replicas, parameters })
    }

    /// The replicas.
    pub fn replicas(&self) -> &[M] {
        &self.replicas
    }

    /// Shares out a batch of `rows`. `loss` gives a replica's mean loss over its range of them.
    ///
    /// The gradient of the whole batch's mean loss is added to every replica, and that loss is
    /// returned. Nothing is read back.
    pub fn backward(
        &self,
        rows: usize,
        mut loss: impl FnMut(&M, Range<usize>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let count = self.replicas.len();
        if rows < count {
            return Err(Error::invalid(format!(
                "data parallel: a batch of {rows} is too small for {count} replicas"
            )));
        }
        let trained = || self.parameters.iter().filter(|copies| copies[0].is_trainable());
        // What earlier batches have left is summed over the replicas already.
        let earlier: Vec<Vec<_>> = trained()
            .map(|copies| copies.iter().map(|copy| copy.value().take_grad()).collect())
            .collect();
        let share = |(place, replica)| {
            let range = rows * place / count..rows * (place + 1) / count;
            let share = loss(replica, range.clone())?.mul(range.len() as f64 / rows as f64)?;
            share.backward().map(|()| share.detach())
        };
        let shares = self.replicas.iter().enumerate().map(share).collect::<Result<Vec<_>>>();
        for (copies, earlier) in trained().zip(earlier) {
            let weights: Vec<_> = copies.iter().map(Parameter::value).collect();
            let mut sums: Vec<_> = weights
                .iter()
                .map(|weight| weight.take_grad().filter(|_| shares.is_ok()))
                .collect();
            if count > 1 && sums.iter().any(Option::is_some) {
                let own = sums
                    .into_iter()
                    .zip(&weights)
                    .map(|(own, weight)| own.map_or_else(|| weight.zeros_like(), Ok));
                sums =
                    all_reduce(&own.collect::<Result<Vec<_>>>()?)?.into_iter().map(Some).collect();
            }
            for ((weight, earlier), sum) in weights.iter().zip(earlier).zip(sums) {
                earlier
                    .into_iter()
                    .chain(sum)
                    .try_for_each(|gradient| weight.add_grad(gradient))?;
            }
        }
        let shares = shares?;
        shares[1..]
            .iter()
            .try_fold(shares[0].clone(), |total, share| &total + share.to_device(&total.device()))
    }
}
