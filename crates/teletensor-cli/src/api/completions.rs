//! `/v1/chat/completions` and `/v1/completions`: from a request to the engine.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use teletensor::models::{CompletionOptions, GenerationConfig, LanguageModel, Prompt};
use tensor_program::SamplingFlags;

use super::choices::{Answer, Delivery, Form};
use super::error::{ApiError, Result};
use super::fields::{Fields, Input, outside_vocabulary};
use super::messages;
use super::routes::Endpoint;

/// For all prompts of a request together.
const MAX_CHOICES: usize = 128;
const MAX_ALTERNATIVES: usize = 20;
/// In an answer that is not streamed. Each takes about a kilobyte while its JSON is made.
const MAX_LOGPROBS: usize = 1 << 18;
const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_BYTES: usize = 1024;
const MAX_BIASES: usize = 1024;
/// OpenAI's default for `/v1/completions`.
const TEXT_TOKENS: usize = 16;
/// These are for billing, caching or speed.
const IGNORED: [&str; 8] = [
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

pub async fn chat(State(endpoint): State<Arc<Endpoint>>, body: Body) -> Result<Response> {
    answer(endpoint, body, Form::Chat).await
}

pub async fn text(State(endpoint): State<Arc<Endpoint>>, body: Body) -> Result<Response> {
    answer(endpoint, body, Form::Text).await
}

async fn answer(endpoint: Arc<Endpoint>, body: Body, form: Form) -> Result<Response> {
    let shared = endpoint.clone();
    let submit = move |request, body: &[u8]| submit(&shared, request, body, form);
    endpoint.bodies.parse(body, submit).await?.respond().await
}

fn submit(endpoint: &Endpoint, mut request: Fields, body: &[u8], form: Form) -> Result<Answer> {
    let models = endpoint.models()?;
    let (model, name) = endpoint.language_model(&models, &mut request)?;
    let delivery = delivery(&mut request)?;
    let choices = request.number("n", 1..=MAX_CHOICES)?.unwrap_or(1);
    let mut options = options(&mut request, model, &endpoint.sampling, form)?;
    request.only("response_format", &[json!({ "type": "text" })])?;
    request.ignore(&IGNORED);
    let field = if form == Form::Chat { "messages" } else { "prompt" };
    let refused = |refusal| ApiError::refused(field, refusal);
    let prompts = if form == Form::Chat {
        request.only("modalities", &[json!(["text"])])?;
        let chat = messages::chat(&mut request, body, model)?;
        request.finish()?;
        vec![model.chat_prompt(&chat).map_err(refused)?]
    } else {
        request.only("echo", &[json!(false)])?;
        request.only("suffix", &[json!("")])?;
        request.only("best_of", &[json!(choices)])?;
        let inputs = request.inputs(field, MAX_CHOICES / choices, model.vocabulary())?;
        request.finish()?;
        let prompt = |input| match input {
            Input::Text(text) => model.text_prompt(&text).map_err(refused),
            Input::Ids(ids) => Ok(Prompt::from(ids)),
        };
        inputs.into_iter().map(prompt).collect::<Result<_>>()?
    };

    let all_choices = prompts.len() * choices;
    if all_choices > endpoint.places {
        let most = endpoint.places;
        let problem =
            format!("{all_choices} choices are more than the queue holds; ask for {most}");
        return Err(ApiError::invalid(if choices > 1 { "n" } else { field }, problem));
    }
    if let (Some(alternatives), Delivery::Whole) = (options.logprobs, delivery) {
        let most = MAX_LOGPROBS / (all_choices * (1 + alternatives)).max(1);
        if options.max_tokens != usize::MAX && options.max_tokens.min(model.context()) > most {
            let problem = format!("with these log-probabilities, ask for {most} tokens or stream");
            return Err(ApiError::invalid("max_tokens", problem));
        }
        options.max_tokens = options.max_tokens.min(most);
    }

    let mut answer = Answer::new(form, name, delivery, options.logprobs.is_some(), models.clone());
    let seed = options.seed;
    for prompt in &prompts {
        for choice in 0..choices {
            options.seed = seed.map(|seed| seed.wrapping_add(choice as u64));
            // A prompt counts once, however many choices it has.
            let prompt_tokens = if choice == 0 { prompt.ids().len() } else { 0 };
            answer.add(model.complete(prompt, &options).map_err(refused)?, prompt_tokens);
        }
    }
    Ok(answer)
}

fn delivery(request: &mut Fields) -> Result<Delivery> {
    let mut with_usage = false;
    if let Some(mut options) = request.object("stream_options")? {
        with_usage = options.take("include_usage")?.unwrap_or(false);
    }
    let streams = request.take("stream")?.unwrap_or(false);
    Ok(if streams { Delivery::Stream { with_usage } } else { Delivery::Whole })
}

fn options(
    request: &mut Fields,
    model: &LanguageModel,
    defaults: &SamplingFlags,
    form: Form,
) -> Result<CompletionOptions> {
    let mut options = CompletionOptions::new(sampling(request, model, defaults)?);
    let tokens = 1..=u32::MAX as usize;
    let old_limit = request.number("max_tokens", tokens.clone())?;
    let limit = request.number("max_completion_tokens", tokens)?.or(old_limit);
    options.max_tokens = limit.unwrap_or(if form == Form::Chat { usize::MAX } else { TEXT_TOKENS });
    options.seed =
        request.number("seed", i64::MIN.into()..=i128::from(u64::MAX))?.map(|it| it as u64);
    options.stop = stop_strings(request)?;
    if form == Form::Text {
        options.logprobs = request.number("logprobs", 0..=MAX_ALTERNATIVES)?;
        return Ok(options);
    }
    let alternatives = request.number("top_logprobs", 0..=MAX_ALTERNATIVES)?.unwrap_or(0);
    options.logprobs = request.take("logprobs")?.unwrap_or(false).then_some(alternatives);
    if alternatives > 0 && options.logprobs.is_none() {
        return Err(request.invalid("top_logprobs", "it needs logprobs to be true"));
    }
    options.parallel_tool_calls = request.take("parallel_tool_calls")?.unwrap_or(true);
    Ok(options)
}

/// What the request says, or else the command's flags, or else the model's generation config.
fn sampling(
    request: &mut Fields,
    model: &LanguageModel,
    defaults: &SamplingFlags,
) -> Result<GenerationConfig> {
    let temperature = request.number("temperature", 0.0..=2.0)?.or(defaults.temperature);
    let config = model.generation_config(temperature != Some(0.0));
    let mut config = config.map_err(|cause| request.invalid("temperature", cause))?;
    defaults.override_config(&mut config);
    for (name, range, setting) in [
        ("top_p", 0.0..=1.0, &mut config.top_p),
        ("min_p", 0.0..=1.0, &mut config.min_p),
        ("repetition_penalty", 0.01..=100.0, &mut config.repetition_penalty),
        ("presence_penalty", -2.0..=2.0, &mut config.presence_penalty),
        ("frequency_penalty", -2.0..=2.0, &mut config.frequency_penalty),
    ] {
        *setting = request.number(name, range)?.unwrap_or(*setting);
    }
    config.temperature = temperature.unwrap_or(config.temperature);
    // Some clients write -1 for all tokens.
    if let Some(top_k) = request.number("top_k", -1..=i32::MAX)? {
        config.top_k = top_k.max(0) as usize;
    }
    if request.take("ignore_eos")? == Some(true) {
        config.stop.clear();
    }
    config.logit_bias = logit_bias(request, model.vocabulary())?;
    Ok(config)
}

fn logit_bias(request: &mut Fields, vocabulary: usize) -> Result<Vec<(u32, f32)>> {
    let biases: BTreeMap<u32, f32> = request.take("logit_bias")?.unwrap_or_default();
    let problem = if biases.len() > MAX_BIASES {
        format!("give at most {MAX_BIASES} tokens")
    } else if biases.keys().any(|id| *id as usize >= vocabulary) {
        outside_vocabulary(vocabulary)
    } else if biases.values().any(|bias| bias.abs() > 100.0) {
        "give biases from -100 to 100".into()
    } else {
        return Ok(biases.into_iter().collect());
    };
    Err(request.invalid("logit_bias", problem))
}

fn stop_strings(request: &mut Fields) -> Result<Vec<String>> {
    let strings = match request.value("stop") {
        None => Some(Vec::new()),
        Some(Value::String(one)) => Some(vec![one]),
        Some(list) => serde_json::from_value(list).ok(),
    };
    let fit = |all: &Vec<String>| {
        all.len() <= MAX_STOP_STRINGS && all.iter().all(|it| it.len() <= MAX_STOP_BYTES)
    };
    strings.filter(fit).ok_or_else(|| {
        let most = format!("{MAX_STOP_STRINGS} strings of at most {MAX_STOP_BYTES} bytes");
        request.invalid("stop", format_args!("give a string, or a list of up to {most}"))
    })
}
