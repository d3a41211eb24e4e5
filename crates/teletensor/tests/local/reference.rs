//! Compares results with those that PyTorch has stored in `fixtures`.

use std::collections::BTreeSet;

use teletensor::nn::WeightFiles;
use teletensor::{DType, Device, Result, Tensor};

/// The cases of one fixture file, and which of them have been checked.
pub struct Reference {
    pub device: Device,
    files: WeightFiles,
    unchecked: BTreeSet<String>,
}

impl Reference {
    pub fn open(name: &str) -> Result<Self> {
        let folder = env!("CARGO_MANIFEST_DIR");
        let files = WeightFiles::open(format!("{folder}/tests/fixtures/{name}.safetensors"))?;
        let cases = files.iter().map(|(name, _)| name.split_once('/').unwrap().0.to_owned());
        let unchecked = cases.collect();
        Ok(Self { device: super::cpu(), files, unchecked })
    }

    /// The cases that have not been checked yet.
    pub fn unchecked(&self) -> Vec<String> {
        self.unchecked.iter().cloned().collect()
    }

    /// A tensor of a case, if it has one by that name.
    pub fn get(&self, case: &str, name: &str) -> Option<Tensor> {
        self.files.load(&format!("{case}/{name}"), &self.device).ok()
    }

    /// The names of a case's tensors of one kind, in order.
    pub fn names(&self, case: &str, kind: &str) -> Vec<String> {
        let prefix = format!("{case}/{kind}.");
        self.files
            .iter()
            .filter_map(|(name, _)| name.strip_prefix(&prefix))
            .map(String::from)
            .collect()
    }

    fn list(&self, case: &str, kind: &str) -> Vec<Tensor> {
        (0..).map_while(|index| self.get(case, &format!("{kind}.{index}"))).collect()
    }

    /// Checks the outputs of `op` and the gradients of its inputs, in each of `dtypes`.
    pub fn check(
        &mut self,
        case: &str,
        dtypes: &[DType],
        op: impl Fn(&[Tensor], DType) -> Result<Vec<Tensor>>,
    ) -> Result<()> {
        assert!(self.unchecked.remove(case), "{case} is not stored, or is checked twice");
        for &dtype in dtypes {
            let leaf = |x: Tensor| {
                if x.dtype().is_float() { x.to_dtype(dtype)?.require_grad() } else { Ok(x) }
            };
            let inputs = self.list(case, "in").into_iter().map(leaf).collect::<Result<Vec<_>>>()?;
            let outputs = op(&inputs, dtype).map_err(|e| e.context(case))?;
            let expected = self.list(case, "out");
            assert_eq!(outputs.len(), expected.len(), "{case}");
            let mut losses = Vec::new();
            for (index, (output, expected)) in outputs.iter().zip(&expected).enumerate() {
                let right_dtype =
                    if expected.dtype().is_float() { dtype } else { expected.dtype() };
                assert_eq!(output.dtype(), right_dtype, "{case}");
                assert_close(output, expected, &format!("{case} as {dtype}, output {index}"))?;
                if output.requires_grad() {
                    let end = index + output.numel();
                    let gradient =
                        Tensor::arange(index, end, 1, DType::F64, &self.device)?.cos()?;
                    losses.push(output.to_dtype(DType::F64)?.reshape(-1)?.mul(&gradient)?.sum()?);
                }
            }
            if !losses.is_empty() {
                Tensor::stack(&losses, 0)?.sum()?.backward()?;
            }
            for (index, input) in inputs.iter().enumerate() {
                if let Some(expected) = self.get(case, &format!("grad.{index}")) {
                    let what = format!("{case} as {dtype}, gradient {index}");
                    assert_close(&input.grad().expect(&what), &expected, &what)?;
                }
            }
        }
        Ok(())
    }
}

/// Asserts that two tensors agree to the precision of the first one's dtype.
pub fn assert_close(got: &Tensor, expected: &Tensor, what: &str) -> Result<()> {
    assert_eq!(got.shape(), expected.shape(), "{what}");
    let tolerance = match got.dtype() {
        DType::F16 => 4e-3,
        DType::BF16 => 3e-2,
        DType::F32 => 5e-6,
        _ => 2e-7,
    };
    let got = got.to_dtype(DType::F64)?.to_vec::<f64>()?;
    let expected = expected.to_dtype(DType::F64)?.to_vec::<f64>()?;
    for (index, (a, b)) in got.iter().zip(&expected).enumerate() {
        let is_close = b.is_finite() && (a - b).abs() <= tolerance * (1.0 + b.abs());
        let is_same = a == b || (a.is_nan() && b.is_nan());
        assert!(is_close || is_same, "{what}: element {index} is {a}, and PyTorch's {b}");
    }
    Ok(())
}
