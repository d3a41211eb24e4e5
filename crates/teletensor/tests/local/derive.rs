//! `#[derive(Module)]`, through the facade.

use std::sync::Arc;

use teletensor::nn::{self, Linear, Mode, Module, Parameter};
use teletensor::{Device, Result};

use super::cpu;

#[derive(Module)]
struct Model {
    scale: Parameter,
    absent: Option<Parameter>,
    r#type: Option<Parameter>,
    #[module(rename = "encoder.layer")]
    layers: Vec<Linear>,
    grid: [Vec<Parameter>; 2],
    boxed: Box<dyn Module>,
    shared: Arc<Parameter>,
    #[module(flatten)]
    inner: Linear,
    #[module(skip)]
    left_out: Parameter,
    modes: Option<Box<Mode>>,
}

#[derive(nn::Module)]
struct Pair<M, Note, const N: usize>([M; N], #[module(skip)] Note, Parameter)
where
    Note: Copy;

#[derive(Module)]
struct Tree {
    value: Parameter,
    children: Vec<Tree>,
}

#[derive(Module)]
struct Empty;

fn parameter(device: &Device) -> Parameter {
    Parameter::uniform([1], 1, device).unwrap()
}

fn names(module: &impl Module) -> String {
    Vec::from_iter(module.named_parameters().into_iter().map(|(name, _)| name)).join(" ")
}

#[test]
fn members_are_named_by_their_fields() -> Result<()> {
    let device = cpu();
    let mode = Mode::default();
    let model = Model {
        scale: parameter(&device),
        absent: None,
        r#type: Some(parameter(&device)),
        layers: vec![Linear::new(1, 1, &device)?],
        grid: [vec![], vec![parameter(&device), parameter(&device)]],
        boxed: Box::new(parameter(&device)),
        shared: Arc::new(parameter(&device)),
        inner: Linear::new(1, 1, &device)?,
        left_out: parameter(&device),
        modes: Some(Box::new(mode.clone())),
    };
    assert_eq!(
        names(&model),
        "scale type encoder.layer.0.weight encoder.layer.0.bias grid.1.0 grid.1.1 boxed shared \
         weight bias"
    );
    assert!(model.named_parameters()[0].1 == model.scale);
    assert!(model.named_parameters().iter().all(|(_, it)| *it != model.left_out));
    model.eval();
    assert!(!mode.is_training());
    model.train();
    assert!(mode.is_training());
    Ok(())
}

#[test]
fn generic_tuple_recursive_and_unit_structs_derive_it() {
    let device = cpu();
    let leaf = Tree { value: parameter(&device), children: Vec::new() };
    let tree = Tree { value: parameter(&device), children: vec![leaf] };
    let pair = Pair([tree], "no module", parameter(&device));
    assert_eq!(names(&pair), "0.0.value 0.0.children.0.value 2");
    assert_eq!(pair.1, "no module");
    assert_eq!(names(&Empty), "");
}
