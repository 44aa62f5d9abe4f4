//! How a request fails.

use reqwest::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::FileText;
use crate::error::{Error, ErrorKind};

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct ApiError {
    /// One word for programs: `invalid`, `unauthorized`, `forbidden`, `not_found`, `method_not_allowed`, `conflict`,
    /// `refused`, `changed`, `too_large`, `busy`, `io`, `unreachable` or `unavailable`.
    pub code: String,
    /// The place and the cause, for people.
    pub message: String,
    /// The line of a mistake in a definition, from 1.
    pub line: Option<u32>,
    /// Its column in characters, from 1.
    pub column: Option<u32>,
    /// The instance on which it happened, if the request was for several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    /// With the code `changed`: the files that are not what the request meant to replace.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conflicts: Vec<FileText>,
}

/// The body of every answer that is no success.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub error: ApiError,
}

impl<E: Into<ApiError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { error: error.into() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Code {
    Invalid,
    Unauthorized,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    Conflict,
    Refused,
    Changed,
    TooLarge,
    Busy,
    Io,
    Unreachable,
    Unavailable,
}

const CODES: [(Code, &str, StatusCode); 13] = [
    (Code::Invalid, "invalid", StatusCode::BAD_REQUEST),
    (Code::Unauthorized, "unauthorized", StatusCode::UNAUTHORIZED),
    (Code::Forbidden, "forbidden", StatusCode::FORBIDDEN),
    (Code::NotFound, "not_found", StatusCode::NOT_FOUND),
    (Code::MethodNotAllowed, "method_not_allowed", StatusCode::METHOD_NOT_ALLOWED),
    (Code::Conflict, "conflict", StatusCode::CONFLICT),
    (Code::Refused, "refused", StatusCode::CONFLICT),
    (Code::Changed, "changed", StatusCode::PRECONDITION_FAILED),
    (Code::TooLarge, "too_large", StatusCode::PAYLOAD_TOO_LARGE),
    (Code::Busy, "busy", StatusCode::TOO_MANY_REQUESTS),
    (Code::Io, "io", StatusCode::INTERNAL_SERVER_ERROR),
    (Code::Unreachable, "unreachable", StatusCode::BAD_GATEWAY),
    (Code::Unavailable, "unavailable", StatusCode::SERVICE_UNAVAILABLE),
];

impl Code {
    pub fn because(self, message: impl Into<String>) -> ApiError {
        let word = CODES.iter().find(|(code, ..)| *code == self).map_or("", |(_, word, _)| word);
        ApiError {
            code: word.to_owned(),
            message: message.into(),
            line: None,
            column: None,
            instance: None,
            conflicts: Vec::new(),
        }
    }

    /// The same, as a route answers it.
    pub fn failure(self, message: impl Into<String>) -> Failure {
        self.because(message).into()
    }
}

impl ApiError {
    pub(crate) fn is(&self, wanted: Code) -> bool {
        CODES.iter().any(|(code, word, _)| *code == wanted && *word == self.code)
    }

    /// The same error, said to be that of another instance.
    pub(crate) fn on(self, instance: &str) -> Self {
        Self { message: format!("on {instance}: {}", self.message), instance: Some(instance.to_owned()), ..self }
    }

    pub(crate) fn status(&self) -> StatusCode {
        CODES.iter().find(|(_, word, _)| *word == self.code).map_or(StatusCode::BAD_GATEWAY, |(.., status)| *status)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Invalid => Code::Invalid,
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::Conflict if !error.conflicts.is_empty() => Code::Changed,
            ErrorKind::Conflict => Code::Conflict,
            ErrorKind::Refused => Code::Refused,
            ErrorKind::Io => Code::Io,
            _ => Code::Unavailable,
        };
        let (line, column) = error.diagnostic().map(|mistake| (mistake.line, mistake.column)).unzip();
        let plain = code.because(error.to_string());
        Self { line, column, conflicts: error.conflicts, ..plain }
    }
}
