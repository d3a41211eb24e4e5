//! The stored cases, and comparing a tensor with one's values.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use teletensor::{DType, Device, Tensor, bf16, f16};

macro_rules! families {
    ($($name:literal,)*) => {
        [$((
            $name,
            include_str!(concat!("../../fixtures/generated/", $name, ".jsonl")),
            include_bytes!(concat!("../../fixtures/generated/", $name, ".bin")) as &[u8],
        )),*]
    };
}

/// Each family's name, its cases, and the values that these point into.
const FAMILIES: &[(&str, &str, &[u8])] = &families![
    "attention",
    "convolution",
    "creation",
    "elementwise",
    "indexing",
    "matmul",
    "movement",
    "norms",
    "optimizers",
    "pools",
    "quantized",
    "reductions",
    "rowwise",
    "signals",
];

pub struct Case {
    /// Its file and line.
    pub place: String,
    pub op: String,
    pub args: Value,
    pub inputs: Vec<Stored>,
    pub outputs: Vec<Stored>,
    /// A gradient for the first output, and from it that of each float input; or nothing.
    pub gradients: Vec<Stored>,
    /// In units of each dtype's usual error; 0 asks for the exact values.
    pub tolerance: f64,
}

impl Case {
    /// The dtype by which the op table lists this case.
    pub fn dtype(&self) -> DType {
        self.inputs.first().unwrap_or(&self.outputs[0]).dtype
    }
}

pub struct Stored {
    pub dtype: DType,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

pub fn cases() -> Result<Vec<Case>> {
    let mut all = Vec::new();
    for (name, lines, values) in FAMILIES {
        all.extend(family(name, lines, values).with_context(|| format!("{name}.jsonl"))?);
    }
    Ok(all)
}

fn family(name: &str, lines: &str, values: &[u8]) -> Result<Vec<Case>> {
    /// A dtype, a shape and an offset in the values.
    type Place = (String, Vec<usize>, usize);

    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Line {
        op: String,
        args: Value,
        inputs: Vec<Place>,
        outputs: Vec<Place>,
        gradients: Vec<Place>,
        tolerance: f64,
        /// How many times to stack the outputs and the first inputs, and how many inputs those are.
        repeat: Option<(usize, usize)>,
    }

    let load = |(dtype, mut shape, offset): Place, times: usize| -> Result<Stored> {
        let dtype: DType = dtype.parse()?;
        let bytes =
            values[offset..][..shape.iter().product::<usize>() * dtype.size()].repeat(times);
        shape.iter_mut().take(1).for_each(|rows| *rows *= times);
        Ok(Stored { dtype, shape, bytes })
    };
    let parse = |(number, text): (usize, &str)| {
        let Line { op, args, inputs, outputs, gradients, tolerance, repeat } =
            serde_json::from_str(text)?;
        let (times, repeated) = repeat.unwrap_or((1, 0));
        let inputs = inputs
            .into_iter()
            .enumerate()
            .map(|(i, it)| load(it, if i < repeated { times } else { 1 }));
        let outputs = outputs.into_iter().map(|it| load(it, times)).collect::<Result<_>>()?;
        let gradients = gradients.into_iter().map(|it| load(it, 1)).collect::<Result<_>>()?;
        let place = format!("{name}.jsonl:{number}");
        Ok(Case {
            place,
            op,
            args,
            inputs: inputs.collect::<Result<_>>()?,
            outputs,
            gradients,
            tolerance,
        })
    };
    (1..).zip(lines.lines()).skip(1).map(parse).collect()
}

/// How many cases were written that need only dtypes which are `stored`, by each file's first line.
pub fn count(stored: impl Fn(DType) -> bool) -> Result<usize> {
    #[derive(Deserialize)]
    struct Header {
        cases: BTreeMap<String, usize>,
    }

    let mut total = 0;
    for (_, lines, _) in FAMILIES {
        let header: Header = serde_json::from_str(lines.lines().next().unwrap_or_default())?;
        for (dtypes, count) in header.cases {
            let dtypes = dtypes.split(' ').map(str::parse).collect::<Result<Vec<DType>, _>>()?;
            total += if dtypes.into_iter().all(&stored) { count } else { 0 };
        }
    }
    Ok(total)
}

impl Stored {
    pub fn upload(&self, device: &Device) -> teletensor::Result<Tensor> {
        Tensor::from_reader(&self.bytes[..], &self.shape, self.dtype, device)
    }

    pub fn compare(&self, got: &Tensor, tolerance: f64) -> Result<()> {
        let (dtype, shape) = (self.dtype, &self.shape);
        ensure!(
            got.dtype() == dtype && got.shape() == shape,
            "it gave {got:?}, not {dtype}{shape:?}"
        );
        let mut bytes = Vec::new();
        got.to_writer(&mut bytes)?;
        ensure!(bytes.len() == self.bytes.len(), "it gave {} bytes", bytes.len());
        // Half precision is computed as `f32` and rounded once, so its tolerance does not grow.
        let bound = match dtype {
            DType::F64 => 1e-14 * tolerance,
            DType::F32 => 1e-6 * tolerance,
            DType::F16 => 1e-3 * tolerance.min(1.0),
            _ => 8e-3 * tolerance.min(1.0),
        };
        for (i, (got, want)) in
            bytes.chunks(dtype.size()).zip(self.bytes.chunks(dtype.size())).enumerate()
        {
            if got != want {
                let floats = float(dtype, got).zip(float(dtype, want));
                let (got, want) = floats
                    .with_context(|| format!("element {i} has bytes {got:?}, not {want:?}"))?;
                let near = want.is_finite() && (got - want).abs() <= bound * want.abs().max(1.0);
                ensure!(
                    near || (got.is_nan() && want.is_nan()),
                    "element {i} is {got:e}, not {want:e}"
                );
            }
        }
        Ok(())
    }
}

fn float(dtype: DType, bytes: &[u8]) -> Option<f64> {
    match dtype {
        DType::F64 => Some(f64::from_le_bytes(bytes.try_into().ok()?)),
        DType::F32 => Some(f32::from_le_bytes(bytes.try_into().ok()?).into()),
        DType::F16 => Some(f16::from_le_bytes(bytes.try_into().ok()?).into()),
        DType::BF16 => Some(bf16::from_le_bytes(bytes.try_into().ok()?).into()),
        _ => None,
    }
}
