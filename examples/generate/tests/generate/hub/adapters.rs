//! An adapter's repository, whose base model is another repository.

use serde_json::{Value, json};

use super::Home;
use super::stand_in::{Commit, StandIn};
use crate::report;
use crate::tiny::expected;
use crate::variants::group;

#[test]
fn an_adapter_goes_on_the_model_that_it_names_and_not_on_weights_uploaded_with_it() {
    let mut alone = Commit::of("adapters/plain", "a");
    let file = alone.files.get_mut("adapter_config.json").unwrap();
    let mut config: Value = serde_json::from_slice(file).unwrap();
    config["base_model_name_or_path"] = json!("acme/base");
    *file = config.to_string().into();
    let mut with_weights = alone.clone();
    with_weights.files.extend(Commit::of("gpt2", "a").files);

    for adapter in [alone, with_weights] {
        let base = Commit::of("qwen2", "b");
        let hub = StandIn::start(move |request| {
            if request.path.contains("acme/base") { &base } else { &adapter }.answer(request)
        });
        let home = Home::new();
        let mut command = home.generate("acme/tuned", &hub.url);
        command.args(["--prompt", expected("qwen2")["prompt"].as_str().unwrap()]);
        assert_eq!(report(&mut command)["token_ids"], group("adapters")[0]["token_ids"]);
    }
}
