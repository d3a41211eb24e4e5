//! Errors in OpenAI's form.

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use teletensor::models::Refusal;
use teletensor::{Error, ErrorKind};
use tensor_platform::printable;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
    param: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: printable(&message.to_string()), param: None }
    }

    /// A 400 that names the field `param`.
    pub fn of_field(param: &str, code: &'static str, problem: impl Display) -> Self {
        let message = format!("{param:.200}: {problem}");
        Self::new(StatusCode::BAD_REQUEST, code, message).with_param(param)
    }

    pub fn invalid(param: &str, problem: impl Display) -> Self {
        Self::of_field(param, "invalid_value", problem)
    }

    pub fn unsupported(param: &str, problem: impl Display) -> Self {
        Self::of_field(param, "unsupported_parameter", problem)
    }

    pub fn too_long(param: &str, tokens: usize, context: usize) -> Self {
        let problem = format!(
            "at least {tokens} tokens are too many for the model's context of {context}; send fewer"
        );
        Self::of_field(param, "context_length_exceeded", problem)
    }

    pub fn busy(cause: impl Display) -> Self {
        let message = format!("{cause}; try again later");
        Self::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", message)
    }

    pub fn unavailable(cause: impl Display) -> Self {
        let message = format!("the model is unavailable: {cause}; try again later");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "model_unavailable", message)
    }

    pub fn internal(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause)
    }

    /// The engine's refusal of the prompt in the field `param`.
    pub fn refused(param: &str, refusal: Refusal) -> Self {
        match refusal {
            Refusal::TooLong { prompt, context } => Self::too_long(param, prompt, context),
            Refusal::QueueFull => Self::busy("the queue is full"),
            Refusal::Unavailable(cause) => Self::unavailable(cause),
            invalid => Self::invalid(param, invalid),
        }
    }

    pub fn with_param(self, param: &str) -> Self {
        Self { param: Some(format!("{param:.200}")), ..self }
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self;
        json!({ "error": { "message": message, "type": kind, "param": param, "code": code } })
    }
}

/// The failure of a request that has begun to run.
impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::SessionLost | ErrorKind::EndedByOperator | ErrorKind::Connect => {
                Self::unavailable(error)
            }
            _ => {
                tracing::error!(cause = error.to_string(), "a request has failed");
                Self::internal(error)
            }
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, json_response(self.to_json().to_string())).into_response();
        let (name, value) = match self.status {
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            StatusCode::SERVICE_UNAVAILABLE => (header::RETRY_AFTER, "2"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer realm=\"Teletensor\""),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

pub fn json_response(json: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}
