use std::collections::BTreeMap;

use teletensor::nn::{
    BatchNorm, Linear, LoadOptions, Module, Parameter, WeightFiles, save_safetensors,
};
use teletensor::{CpuOptions, DType, Device, ErrorKind, Tensor};

#[derive(Module)]
struct Network {
    layers: Vec<Linear>,
    norm: BatchNorm,
    head: Linear,
}

type Tensors = BTreeMap<String, Tensor>;

fn cpu() -> Device {
    Device::cpu_with(&CpuOptions::default().threads(1))
}

fn network(layers: usize, device: &Device) -> Network {
    Network {
        layers: (0..layers).map(|_| Linear::new(4, 4, device).unwrap()).collect(),
        norm: BatchNorm::new(4, device).unwrap(),
        head: Linear::new(4, 2, device).unwrap(),
    }
}

/// Other values for each of a module's float parameters.
fn random_like(module: &impl Module) -> Tensors {
    let random = |(name, parameter): (String, Parameter)| {
        let value = parameter.value();
        (name, Tensor::rand(value.shape(), DType::F32, &value.device()).unwrap())
    };
    floats(module).map(random).collect()
}

fn floats(module: &impl Module) -> impl Iterator<Item = (String, Parameter)> {
    module.named_parameters().into_iter().filter(|(_, it)| it.value().dtype().is_float())
}

fn stored(tensors: &Tensors) -> WeightFiles {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    save_safetensors(&path, tensors).unwrap();
    WeightFiles::open(path).unwrap()
}

fn values(tensors: &Tensors) -> BTreeMap<String, Vec<f32>> {
    let read = |tensor: &Tensor| tensor.to_dtype(DType::F32).unwrap().to_vec().unwrap();
    tensors.iter().map(|(name, tensor)| (name.clone(), read(tensor))).collect()
}

fn state(module: &impl Module) -> BTreeMap<String, Vec<f32>> {
    values(&floats(module).map(|(name, it)| (name, it.value())).collect())
}

#[test]
fn every_parameter_is_loaded_and_stays_trained_or_frozen_and_pytorchs_counters_are_skipped() {
    let device = cpu();
    let model = network(2, &device);
    let tensors = random_like(&model);
    let mut with_buffers = tensors.clone();
    for name in ["norm.num_batches_tracked", "embeddings.position_ids"] {
        with_buffers.insert(name.into(), Tensor::ones([], DType::I64, &device).unwrap());
    }
    model.load_state_dict(&stored(&with_buffers)).unwrap();
    assert_eq!(state(&model), values(&tensors));
    for (name, parameter) in floats(&model) {
        assert_eq!(parameter.is_trainable(), !name.contains("running"), "{name}");
    }

    with_buffers.insert("learnt_position_ids".into(), tensors["head.bias"].clone());
    let error = model.load_state_dict(&stored(&with_buffers)).unwrap_err().to_string();
    assert!(error.contains("unexpected: learnt_position_ids;"), "{error}");
}

#[test]
fn one_error_names_all_that_does_not_fit_and_without_strictness_the_rest_is_loaded() {
    let device = cpu();
    let model = network(12, &device);
    let before = state(&model);
    let misnamed = |(name, tensor): (String, Tensor)| {
        let is_layer = name.starts_with("layers");
        (if is_layer { name.replace("weight", "weights") } else { name }, tensor)
    };
    let mut tensors: Tensors = random_like(&model).into_iter().map(misnamed).collect();
    tensors.insert("head.bias".into(), Tensor::ones([3], DType::F32, &device).unwrap());
    tensors.insert("pooler".into(), tensors["head.bias"].clone());
    tensors.remove("norm.running_var");
    let weights = stored(&tensors);

    let error = model.load_state_dict(&weights).unwrap_err();
    let lists = "missing: norm.running_var, layers.{0-11}.weight; \
        unexpected: pooler, layers.{0-11}.weights; \
        mismatched: head.bias is [3] and should be [2]; \
        layers.0.weight may be stored as layers.0.weights";
    assert!(error.kind() == ErrorKind::InvalidUse && error.to_string().contains(lists), "{error}");
    assert_eq!(state(&model), before);

    let report =
        model.load_state_dict_with(&weights, &LoadOptions::default().strict(false)).unwrap();
    assert_eq!(report.to_string(), lists);
    assert_eq!((report.missing.len(), report.unexpected.len()), (13, 13));
    assert_eq!(report.mismatched[0].stored, [3]);
    let loaded = values(&tensors);
    for (name, got) in state(&model) {
        let is_kept = report.missing.contains(&name) || name == "head.bias";
        assert_eq!(&got, if is_kept { &before[&name] } else { &loaded[&name] }, "{name}");
    }
}

#[test]
fn an_error_of_too_many_names_counts_those_that_it_leaves_out_and_keeps_its_remedy() {
    let device = cpu();
    let model = network(1, &device);
    let mut tensors = random_like(&model);
    for number in 0..1000 {
        tensors.insert(format!("extra_{number:03}"), tensors["head.bias"].clone());
    }
    let error = model.load_state_dict(&stored(&tensors)).unwrap_err().to_string();
    let left_out = 1000 - error.matches("extra_").count();
    assert!(error.contains(&format!("and {left_out} more; ")), "{error}");
    assert!(error.ends_with("not strict"), "{error}");
}

#[test]
fn stored_names_are_stripped_renamed_and_ignored() {
    let model = network(2, &cpu());
    let before = state(&model);
    let tensors = random_like(&model);
    let theirs = |(name, tensor): (&String, &Tensor)| {
        (format!("bert.{}", name.replace("layers", "blocks")), tensor.clone())
    };
    let weights = stored(&tensors.iter().map(theirs).collect());
    let error = model.load_state_dict(&weights).unwrap_err().to_string();
    assert!(error.contains("try strip_prefix(\"bert.\")"), "{error}");

    let options = LoadOptions::default().strip_prefix("bert.").rename("blocks", "layers");
    let merging = options.clone().rename(".1.", ".0.");
    let error = model.load_state_dict_with(&weights, &merging).unwrap_err().to_string();
    assert!(error.contains("are both renamed to layers.0.bias"), "{error}");

    assert!(model.load_state_dict_with(&weights, &options.ignore("head.")).unwrap().is_empty());
    let loaded = values(&tensors);
    for (name, got) in state(&model) {
        assert_eq!(&got, if name.starts_with("head") { &before[&name] } else { &loaded[&name] });
    }
}

#[test]
fn half_precision_is_widened_unless_it_is_to_be_kept() {
    let model = network(1, &cpu());
    for half in [DType::F16, DType::BF16] {
        let narrow = |(name, tensor): (String, Tensor)| (name, tensor.to_dtype(half).unwrap());
        let tensors = random_like(&model).into_iter().map(narrow).collect();
        let widening = LoadOptions::default();
        for (options, dtype) in
            [(widening.clone(), DType::F32), (widening.keep_half_precision(), half)]
        {
            let model = network(1, &cpu());
            model.load_state_dict_with(&stored(&tensors), &options).unwrap();
            assert!(floats(&model).all(|(_, it)| it.value().dtype() == dtype));
            assert_eq!(state(&model), values(&tensors));
        }
    }
}

#[test]
fn a_tied_parameter_takes_either_of_its_names_and_refuses_two_that_differ() {
    let device = cpu();
    let number = |value: f32| Tensor::full([1], value, DType::F32, &device).unwrap();
    let weight = Parameter::new(&number(0.0)).unwrap();
    let tied = vec![weight.clone(), weight.clone()];
    let load = |entries: &[(&str, f32)]| {
        let tensors = entries.iter().map(|(name, value)| (name.to_string(), number(*value)));
        tied.load_state_dict(&stored(&tensors.collect()))?;
        weight.value().item::<f32>()
    };
    assert_eq!(load(&[("0", 1.0)]).unwrap(), 1.0);
    assert_eq!(load(&[("1", 2.0)]).unwrap(), 2.0);
    assert_eq!(load(&[("0", 3.0), ("1", 3.0)]).unwrap(), 3.0);
    assert!(load(&[("0", 4.0), ("1", 5.0)]).unwrap_err().to_string().contains("0 and 1 differ"));
    assert!(load(&[]).unwrap_err().to_string().contains("missing: 0;"));
}

#[test]
fn a_load_that_runs_out_of_memory_changes_nothing() {
    let device = Device::cpu_with(&CpuOptions::default().threads(1).memory_limit(3 << 20));
    let parameter =
        |size: usize| Parameter::from(Tensor::from_vec(vec![0f32; size], [size], &device).unwrap());
    let sizes = [1, 1 << 19];
    let module = Vec::from(sizes.map(parameter));
    let ones = |size| Tensor::ones([size], DType::F32, &cpu()).unwrap();
    let weights = stored(&[("0".into(), ones(sizes[0])), ("1".into(), ones(sizes[1]))].into());
    assert_eq!(module.load_state_dict(&weights).unwrap_err().kind(), ErrorKind::OutOfMemory);
    for parameter in module {
        assert_eq!(parameter.value().max().unwrap().item::<f32>().unwrap(), 0.0);
    }
}
