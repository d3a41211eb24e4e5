use teletensor::nn::{WeightFiles, save_safetensors};
use teletensor::{DType, Tensor};

use crate::cpu;

#[test]
fn every_dtype_comes_back_from_a_file_as_it_was_saved() {
    let (device, folder) = (cpu(), tempfile::tempdir().unwrap());
    let ramp = Tensor::arange(0, 15, 1, DType::I32, &device)
        .unwrap()
        .reshape([3, 5])
        .unwrap()
        .t()
        .unwrap();
    let mut tensors: Vec<_> =
        DType::ALL.iter().map(|dtype| (dtype.name(), ramp.to_dtype(*dtype).unwrap())).collect();
    tensors.extend([("empty", ramp.narrow(0, 0, 0).unwrap()), ("scalar", ramp.sum().unwrap())]);
    save_safetensors(
        folder.path().join("model.safetensors"),
        tensors.iter().map(|(name, it)| (*name, it)),
    )
    .unwrap();

    let files = WeightFiles::open(folder.path()).unwrap();
    assert_eq!(files.iter().count(), tensors.len());
    for (name, saved) in &tensors {
        let loaded = files.load(name, &device).unwrap();
        assert_eq!(
            (format!("{loaded:?}"), loaded.to_string()),
            (format!("{saved:?}"), saved.to_string())
        );
    }
    let joined = files.load_joined(&["f16", "u8"], DType::I32, &device).unwrap();
    assert_eq!(joined.to_string(), Tensor::cat(&[&ramp, &ramp], 0).unwrap().to_string());
    assert_eq!(device.stats().unwrap().copies, 0);
}

#[test]
fn a_save_that_fails_leaves_the_earlier_file() {
    let (device, folder) = (cpu(), tempfile::tempdir().unwrap());
    let (path, x) =
        (folder.path().join("x.safetensors"), Tensor::ones([2], DType::I32, &device).unwrap());
    save_safetensors(&path, [("x", &x)]).unwrap();
    let before = std::fs::read(&path).unwrap();
    let error =
        save_safetensors(&path, [("x", &x.floor_divide(0).unwrap())]).unwrap_err().to_string();
    assert!(error.contains("saving x") && error.contains("division by zero"), "{error}");
    assert!(
        save_safetensors(&path, [("x", &x), ("x", &x)])
            .unwrap_err()
            .to_string()
            .contains("is taken")
    );
    assert_eq!(
        (std::fs::read(&path).unwrap(), folder.path().read_dir().unwrap().count()),
        (before, 1)
    );
}

#[test]
fn a_file_cut_at_any_byte_or_of_another_kind_is_refused_when_it_is_opened() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.safetensors");
    save_safetensors(&path, [("x", &Tensor::ones([2], DType::I32, &cpu()).unwrap())]).unwrap();
    let whole = std::fs::read(&path).unwrap();
    let refusal = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        WeightFiles::open(&path).unwrap_err().to_string()
    };
    (0..whole.len()).for_each(|len| assert!(refusal(&whole[..len]).contains("cut short")));
    assert!(refusal(b"version https://git-lfs").contains("Git LFS"));
    assert!(refusal(b"<html><body>").contains("not a safetensors file"));
    let wrong_size: Vec<u8> = String::from_utf8_lossy(&whole[8..]).replace("[2]", "[3]").into();
    assert!(refusal(&[&whole[..8], &wrong_size].concat()).contains("header is damaged"));

    std::fs::write(
        folder.path().join("model.safetensors.index.json"),
        r#"{"weight_map": {"x": "../x"}}"#,
    )
    .unwrap();
    assert!(
        WeightFiles::open(folder.path()).unwrap_err().to_string().contains("not a file beside it")
    );
}
