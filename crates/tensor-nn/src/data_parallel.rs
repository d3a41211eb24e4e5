//! One model on several devices, each with a shard of the batch.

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
        let signature =
            |list: &[(String, Parameter)]| {
                Vec::from_iter(list.iter().map(|(name, it)| {
                    (name.clone(), it.value().shape().to_vec(), it.is_trainable())
                }))
            };
        if let Some(other) = lists.iter().position(|list| signature(list) != signature(first)) {
            return Err(Error::invalid(format!(
                "data parallel: replica {other} has other parameters than the first"
            )));
        }
        let parameters: Vec<Vec<_>> = (0..first.len())
            .map(|index| lists.iter().map(|list| list[index].1.clone()).collect())
            .collect();
        for copies in &parameters {
            let devices: Vec<_> = copies[1..].iter().map(|copy| copy.value().device()).collect();
            let values = broadcast(&copies[0].value().detach(), &devices)?;
            for (copy, value) in copies[1..].iter().zip(values) {
                copy.set(&value)?;
            }
        }
        Ok(Self { replicas, parameters })
    }

    /// The replicas.
    pub fn replicas(&self) -> &[M] {
        &self.replicas
    }

    /// Splits a batch of `rows` among the replicas. `loss` gives a replica's mean loss over its range of them.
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
        // The gradients that earlier batches have accumulated are all-reduced already.
        let earlier: Vec<Vec<_>> = trained()
            .map(|copies| copies.iter().map(|copy| copy.value().take_grad()).collect())
            .collect();
        let weighted_loss = |(rank, replica)| {
            let range = rows * rank / count..rows * (rank + 1) / count;
            let weighted = loss(replica, range.clone())?.mul(range.len() as f64 / rows as f64)?;
            weighted.backward()?;
            Ok(weighted.detach())
        };
        // A failure is returned only once the earlier gradients are back in place.
        let losses: Result<Vec<_>> = self.replicas.iter().enumerate().map(weighted_loss).collect();
        for (copies, earlier) in trained().zip(earlier) {
            let weights: Vec<_> = copies.iter().map(Parameter::value).collect();
            let mut gradients: Vec<_> = weights
                .iter()
                .map(|weight| weight.take_grad().filter(|_| losses.is_ok()))
                .collect();
            if count > 1 && gradients.iter().any(Option::is_some) {
                let local = gradients
                    .into_iter()
                    .zip(&weights)
                    .map(|(gradient, weight)| gradient.map_or_else(|| weight.zeros_like(), Ok))
                    .collect::<Result<Vec<_>>>()?;
                gradients = all_reduce(&local)?.into_iter().map(Some).collect();
            }
            for ((weight, earlier), new) in weights.iter().zip(earlier).zip(gradients) {
                for gradient in [earlier, new].into_iter().flatten() {
                    weight.add_grad(gradient)?;
                }
            }
        }
        let losses = losses?;
        let mut total = losses[0].clone();
        for loss in &losses[1..] {
            total = total.add(&loss.to_device(&total.device())?)?;
        }
        Ok(total)
    }
}
