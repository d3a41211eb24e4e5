//! The public interface of `teletensor::models`.

use serde_json::from_value;
use teletensor::models::{GenerateOptions, LanguageModel, Repository};
use teletensor::{CpuOptions, Device, ErrorKind};
use tensor_testkit::hub_model;

use crate::fixture;
use crate::tiny::{expected, run};

#[test]
fn a_language_model_gives_the_text_of_transformers_in_pieces_and_samples_by_the_seed() {
    let device = Device::cpu_with(&CpuOptions::default());
    let model = LanguageModel::from_pretrained(fixture("qwen2"), &device).unwrap();
    let want = expected("qwen2");
    let prompt = want["prompt"].as_str().unwrap();
    let ids: Vec<u32> = from_value(want["token_ids"].clone()).unwrap();
    let options = GenerateOptions::default().max_tokens(12);
    let mut pieces = Vec::new();
    let text = model.stream(prompt, &options, |piece| pieces.push(piece.to_owned())).unwrap();
    assert_eq!(text, model.tokenizer().decode(&ids).unwrap());
    assert!(pieces.len() > 1 && pieces.concat() == text, "{pieces:?}");

    device.manual_seed(7);
    let sampled = model.generate(prompt, &options.clone().raw().temperature(2.0)).unwrap();
    let flags = ["--max-tokens", "12", "--raw", "--temperature", "2", "--seed", "7"];
    assert_eq!(run("qwen2", &fixture("qwen2"), &flags)["text"], sampled);

    for (prompt, options) in
        [("x".repeat(500), options.clone()), ("x".into(), options.temperature(f64::NAN))]
    {
        assert_eq!(model.generate(&prompt, &options).unwrap_err().kind(), ErrorKind::InvalidUse);
    }
}

#[test]
fn a_batch_is_padded_on_the_right_and_masked() {
    let tokenizer = Repository::open(fixture("qwen2")).unwrap().tokenizer().unwrap();
    let [short, long] = ["a", "a b"].map(|text| tokenizer.encode(text).unwrap());
    let (ids, mask) = tokenizer.encode_batch(&["a", "a b"], &Device::cpu()).unwrap();
    assert_eq!(ids.shape(), [2, long.len()]);
    let padding = long.len() - short.len();
    let want = [vec![true; short.len()], vec![false; padding], vec![true; long.len()]].concat();
    assert!(padding > 0 && mask.to_vec::<bool>().unwrap() == want);
    let ids = ids.to_vec::<u32>().unwrap();
    assert!(ids.starts_with(&short) && ids.ends_with(&long), "{ids:?}");
    assert!(tokenizer.encode_batch(&[""; 0], &Device::cpu()).is_err());
}

#[test]
fn a_model_that_is_no_language_model_opens_from_its_hub_id() {
    const RESNET: &str = "timm/resnet18.a1_in1k";
    if hub_model(RESNET).is_none() {
        return;
    }
    let repository = Repository::open(RESNET).unwrap();
    assert_eq!(repository.weights().unwrap().get("conv1.weight").unwrap().shape(), [64, 3, 7, 7]);
    assert_eq!(crate::read_json(&repository.file("config.json").unwrap())["num_classes"], 1000);
}
