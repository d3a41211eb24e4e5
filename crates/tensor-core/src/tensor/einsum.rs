//! Einstein summation, as permutes, sums and batched matmuls.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt;

use tensor_ir::Shape;

use crate::{Error, Result, Tensor};

/// What an equation calls a dimension. They are ordered as the dimensions of an implicit output.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// One of the dimensions of `...`, of which the last is -1.
    Ellipsis(isize),
    Letter(char),
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ellipsis(dim) => write!(f, "dimension {dim} of the ellipsis"),
            Self::Letter(letter) => write!(f, "'{letter}'"),
        }
    }
}

/// A tensor with a label for each dimension.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

impl Tensor {
    /// Sums the product of `operands` over the letters that the output of `equation` lacks, as
    /// PyTorch's `einsum`: `"bij,bjk->bik"` is a batched matmul.
    ///
    /// A letter that is repeated in one operand takes its diagonal, `...` stands for any other
    /// dimensions, and a size of 1 is broadcast. Without `->`, the output is `...` and then the
    /// letters that occur once, in alphabetical order. Operands are contracted from left to right.
    pub fn einsum(equation: &str, operands: &[impl Borrow<Self>]) -> Result<Self> {
        let operands: Vec<&Self> = operands.iter().map(Borrow::borrow).collect();
        einsum(&equation.replace(' ', ""), &operands)
            .map_err(|e| e.context(format_args!("einsum({equation:?})")))
    }
}

fn einsum(equation: &str, operands: &[&Tensor]) -> Result<Tensor> {
    let (inputs, output) = match equation.split_once("->") {
        Some((inputs, output)) => (inputs, Some(output)),
        None => (equation, None),
    };
    let count = inputs.split(',').count();
    if count != operands.len() {
        return Err(Error::invalid(format!("it names {count} operands, not {}", operands.len())));
    }
    let terms = inputs.split(',').zip(operands).map(|(text, tensor)| Term::parse(text, tensor));
    let terms = terms.collect::<Result<Vec<_>>>()?;
    let sizes = broadcast_sizes(&terms)?;
    let output = output_labels(output, &terms, &sizes)?;

    let mut last_use = BTreeMap::new();
    let mut simplified = Vec::new();
    for (index, term) in terms.into_iter().enumerate() {
        let term = term.take_diagonals()?.squeeze_broadcast(&sizes)?;
        last_use.extend(term.labels.iter().map(|label| (*label, index)));
        simplified.push(term);
    }
    let is_needed = |label: &Label, index: usize| output.contains(label) || last_use[label] > index;
    let mut result = simplified.remove(0).sum_unless(|label| is_needed(label, 0))?;
    for (index, term) in (1..).zip(simplified) {
        result = result.contract(term, |label| is_needed(label, index))?;
    }
    result.permuted(&output)
}

/// The labels of `text`, whose `...` stands for `ellipsis` dimensions.
fn parse_labels(text: &str, ellipsis: usize) -> Result<Vec<Label>> {
    let letter = |letter: char| {
        if !letter.is_ascii_alphabetic() {
            return Err(Error::invalid(format!("{letter:?} is not a letter or part of one `...`")));
        }
        Ok(Label::Letter(letter))
    };
    let Some((before, after)) = text.split_once("...") else {
        return text.chars().map(letter).collect();
    };
    let middle = (-(ellipsis as isize)..0).map(|dim| Ok(Label::Ellipsis(dim)));
    before.chars().map(letter).chain(middle).chain(after.chars().map(letter)).collect()
}

fn broadcast_sizes(terms: &[Term]) -> Result<BTreeMap<Label, usize>> {
    let mut sizes = BTreeMap::new();
    for term in terms {
        for (label, &size) in term.labels.iter().zip(term.tensor.shape()) {
            let known = sizes.entry(*label).or_insert(size);
            if *known == 1 {
                *known = size;
            } else if size != 1 && size != *known {
                return Err(Error::invalid(format!("{label} has the sizes {known} and {size}")));
            }
        }
    }
    Ok(sizes)
}

fn output_labels(
    text: Option<&str>,
    terms: &[Term],
    sizes: &BTreeMap<Label, usize>,
) -> Result<Vec<Label>> {
    let is_ellipsis = |label: &Label| matches!(label, Label::Ellipsis(_));
    let Some(text) = text else {
        let uses = |label: &Label| {
            terms.iter().flat_map(|it| &it.labels).filter(|it| *it == label).count()
        };
        return Ok(sizes.keys().copied().filter(|it| is_ellipsis(it) || uses(it) == 1).collect());
    };
    let labels = parse_labels(text, sizes.keys().filter(|it| is_ellipsis(it)).count())?;
    for (dim, label) in labels.iter().enumerate() {
        if !sizes.contains_key(label) {
            return Err(Error::invalid(format!("the output's {label} is in no operand")));
        }
        if labels[..dim].contains(label) {
            return Err(Error::invalid(format!("the output has {label} twice")));
        }
    }
    Ok(labels)
}

impl Term {
    fn parse(text: &str, tensor: &Tensor) -> Result<Self> {
        let letters = text.chars().filter(char::is_ascii_alphabetic).count();
        let labels = parse_labels(text, tensor.rank().saturating_sub(letters))?;
        if labels.len() != tensor.rank() {
            let meta = tensor.0.meta();
            return Err(Error::invalid(format!("{text:?} does not fit the rank of {meta}")));
        }
        Ok(Self { tensor: tensor.clone(), labels })
    }

    fn dim(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|it| it == label)
    }

    fn sizes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().filter_map(|it| self.dim(it)).map(|dim| self.tensor.shape()[dim]).collect()
    }

    fn permuted(&self, labels: &[Label]) -> Result<Tensor> {
        self.tensor.permute(Vec::from_iter(labels.iter().filter_map(|it| self.dim(it))))
    }

    /// Leaves each label once.
    fn take_diagonals(mut self) -> Result<Self> {
        let repeated = |term: &Self| {
            (0..term.labels.len()).find_map(|second| {
                term.dim(&term.labels[second]).filter(|it| *it < second).map(|it| (it, second))
            })
        };
        while let Some((first, second)) = repeated(&self) {
            let label = self.labels.remove(second);
            if self.tensor.shape()[first] != self.tensor.shape()[second] {
                let meta = self.tensor.0.meta();
                return Err(Error::invalid(format!("{label} has two sizes in {meta}")));
            }
            self.tensor = self.tensor.diagonal(0, first, second)?;
            self.labels.remove(first);
            self.labels.push(label);
        }
        Ok(self)
    }

    /// Drops the dimensions that are broadcast, so that each label that is left has one size.
    fn squeeze_broadcast(self, sizes: &BTreeMap<Label, usize>) -> Result<Self> {
        let dims = self.labels.iter().copied().zip(self.tensor.shape().iter().copied());
        let (labels, shape): (_, Vec<_>) = dims.filter(|(it, size)| sizes[it] == *size).unzip();
        Ok(Self { tensor: self.tensor.reshape(shape)?, labels })
    }

    fn sum_unless(mut self, is_kept: impl Fn(&Label) -> bool) -> Result<Self> {
        let dims = Vec::from_iter((0..self.labels.len()).filter(|it| !is_kept(&self.labels[*it])));
        if !dims.is_empty() {
            // A sum of integers is `i64`, and the next matmul needs the operands' dtype.
            self.tensor = self.tensor.sum_dim(dims, false)?.to_dtype(self.tensor.dtype())?;
            self.labels.retain(is_kept);
        }
        Ok(self)
    }

    /// The product with `other`, summed over the labels that are not needed afterwards. This term
    /// has no such label that `other` lacks.
    fn contract(self, other: Self, is_needed: impl Fn(&Label) -> bool) -> Result<Self> {
        let other = other.sum_unless(|it| is_needed(it) || self.labels.contains(it))?;
        let (shared, rows): (Vec<Label>, Vec<Label>) =
            self.labels.iter().partition(|it| other.labels.contains(it));
        let (batch, inner): (Vec<Label>, Vec<Label>) = shared.iter().partition(|it| is_needed(it));
        let columns =
            Vec::from_iter(other.labels.iter().copied().filter(|it| !shared.contains(it)));

        let shape = [self.sizes(&batch), self.sizes(&rows), other.sizes(&columns)].concat();
        Shape::new(&shape)?;
        let matrices = |term: &Self, groups: [&[Label]; 3]| {
            let sizes = groups.map(|labels| term.sizes(labels).iter().product::<usize>());
            term.permuted(&groups.concat())?.reshape(sizes)
        };
        let left = matrices(&self, [&batch, &rows, &inner])?;
        let right = matrices(&other, [&batch, &inner, &columns])?;
        let product = if inner.is_empty() { left.mul(&right)? } else { left.matmul(&right)? };
        Ok(Self { tensor: product.reshape(shape)?, labels: [batch, rows, columns].concat() })
    }
}
