//! Prints a tensor as NumPy's `print` does, with its default options.

mod numbers;

use std::fmt;

use crate::{DType, Result, Tensor};

/// A tensor with more elements shows only its edges.
const THRESHOLD: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 75;

/// This reads the tensor, or only its edges if it is large. A read that fails shows its cause. A
/// precision, as in `{:.3}`, is the most digits after the point; the default is 8.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match render(self, f.precision()) {
            Ok(text) => f.write_str(&text),
            Err(cause) => write!(f, "<{cause}>"),
        }
    }
}

fn render(tensor: &Tensor, precision: Option<usize>) -> Result<String> {
    let mut shown = tensor.detach();
    let cut: Vec<bool> =
        tensor.shape().iter().map(|size| tensor.numel() > THRESHOLD && *size > 2 * EDGE).collect();
    for (dim, &size) in tensor.shape().iter().enumerate().filter(|(dim, _)| cut[*dim]) {
        shown = Tensor::cat(
            &[shown.narrow(dim, 0, EDGE)?, shown.narrow(dim, size - EDGE, EDGE)?],
            dim,
        )?;
    }
    let words = words(&shown, precision)?;
    Ok(match (tensor.rank(), words.len()) {
        (0, _) => words.concat().trim().to_owned(),
        (_, 0) => "[]".to_owned(),
        _ => nest(&words, shown.shape(), &cut, 1),
    })
}

/// Each element's text, all of one width.
fn words(tensor: &Tensor, precision: Option<usize>) -> Result<Vec<String>> {
    fn read<T: crate::Element, U: From<T>>(tensor: &Tensor) -> Result<Vec<U>> {
        Ok(tensor.to_vec::<T>()?.into_iter().map(U::from).collect())
    }
    let floats = |values: Vec<f64>| match (tensor.rank(), precision) {
        (0, None) => {
            values.into_iter().map(|value| numbers::scalar(value, tensor.dtype())).collect()
        }
        _ => numbers::floats(&values, tensor.dtype(), precision.unwrap_or(8)),
    };
    Ok(match tensor.dtype() {
        DType::F64 => floats(tensor.to_vec()?),
        DType::F32 => floats(read::<f32, _>(tensor)?),
        DType::F16 => floats(read::<crate::f16, _>(tensor)?),
        DType::BF16 => floats(read::<crate::bf16, _>(tensor)?),
        DType::I32 => numbers::integers(&read::<i32, _>(tensor)?),
        DType::U32 => numbers::integers(&read::<u32, _>(tensor)?),
        DType::I16 => numbers::integers(&read::<i16, _>(tensor)?),
        DType::I8 => numbers::integers(&read::<i8, _>(tensor)?),
        DType::U8 => numbers::integers(&read::<u8, _>(tensor)?),
        DType::Bool => tensor
            .to_vec()?
            .into_iter()
            .map(|it| if it { " True" } else { "False" }.into())
            .collect(),
        _ => numbers::integers(&tensor.to_vec()?),
    })
}

/// Lays `words` out in brackets, `depth` levels in. `cut` says where the middle is left out.
fn nest(words: &[String], dims: &[usize], cut: &[bool], depth: usize) -> String {
    let indent = " ".repeat(depth);
    let mut items: Vec<String> = match dims {
        [_] => words.to_vec(),
        _ => words
            .chunks(words.len() / dims[0])
            .map(|part| nest(part, &dims[1..], &cut[1..], depth + 1))
            .collect(),
    };
    if cut[0] {
        items.insert(EDGE, "...".into());
    }
    if dims.len() > 1 {
        return format!("[{}]", items.join(&("\n".repeat(dims.len() - 1) + &indent)));
    }
    let (mut text, mut line) = (String::new(), indent.clone());
    for (i, item) in items.iter().enumerate() {
        // The closing brackets count towards every line's width.
        if i > 0 && line.len() + 1 + item.len() > LINE_WIDTH - depth {
            text = text + line.trim_end() + "\n";
            line.clone_from(&indent);
        } else if i > 0 {
            line.push(' ');
        }
        line += item;
    }
    format!("[{}]", &(text + &line)[depth..])
}
