//! Who may do what: tokens with names and roles.

use std::fmt;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Token;
use crate::error::{Error, ErrorKind};
use anabranch_types::{Name, encoding};

/// The name of a token that was given without one.
const DEFAULT_NAME: &str = "default";
/// Each request is compared with every token.
const MAX_TOKENS: usize = 1000;

/// What a token allows. Each role includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Status, metrics and events, with no key or value of any record.
    Read,
    /// Also errors, queries and taps, and the commands that steer a topology, such as pause and reset.
    Steer,
    /// Also the text of files, changes to them, and writing records.
    Edit,
}

/// Who a request is from, as `GET /v1/access` tells it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Access {
    /// The name of its token. An instance without tokens has none, and lets everybody edit.
    pub name: Option<String>,
    /// What it may do.
    pub role: Role,
}

/// The sender of a request, with the token that goes along when the request is passed to another instance.
#[derive(Clone, Debug)]
pub struct Caller {
    pub access: Access,
    pub token: Option<Token>,
}

/// The tokens that an instance admits. There is at least one, and all instances of an application have the same.
///
/// ```
/// use anabranch::http::Tokens;
///
/// let tokens = Tokens::parse("prometheus read 8f14e45fceea167a\nann edit c9f0f895fb98ab91")?;
/// let builder = anabranch::Instance::builder("shop").tokens(tokens);
/// # Ok::<(), anabranch::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tokens(Vec<NamedToken>);

#[derive(Clone, Debug)]
struct NamedToken {
    name: String,
    role: Role,
    token: Token,
}

impl Tokens {
    /// Reads lines of `NAME ROLE TOKEN`, with comments after `#`. A text that is only a token has the name `default` and
    /// the role edit.
    pub fn parse(text: &str) -> Result<Self, Error> {
        if text.split_whitespace().nth(1).is_none() {
            return Token::new(text).map(Self::from);
        }
        let invalid = |message: String| Error::new(ErrorKind::Invalid, message);
        let mut tokens: Vec<NamedToken> = Vec::new();
        for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
            let named = NamedToken::parse(line, &tokens).map_err(|cause| invalid(format!("line {number}: {cause}")))?;
            tokens.extend(named);
        }
        if tokens.is_empty() { Err(invalid("there is no token, only comments".to_owned())) } else { Ok(Self(tokens)) }
    }

    /// Reads a file that has what [`parse`](Self::parse) takes.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = path.as_ref().display();
        let text = encoding::read_to_string(&path).map_err(|error| Error::io(format_args!("read {file}"), error))?;
        Self::parse(&text).map_err(|error| Error::new(error.kind(), format!("{file}: {error}")))
    }

    /// The first token with the highest role. An instance offers it to the others when no request is behind its call.
    pub fn strongest(&self) -> &Token {
        &self.0.iter().rev().max_by_key(|named| named.role).expect("there is at least one token").token
    }

    /// Compares `offered` with every token, so that the time taken does not tell which one it is.
    pub(crate) fn identify(&self, offered: &str) -> Option<Caller> {
        let offered = Token::new(offered).ok()?;
        let found =
            self.0.iter().fold(None, |found, named| named.token.matches(&offered).then_some(named).or(found))?;
        Some(Caller { access: Access { name: Some(found.name.clone()), role: found.role }, token: Some(offered) })
    }
}

/// One token with the name `default` and the role edit.
impl From<Token> for Tokens {
    fn from(token: Token) -> Self {
        Self(vec![NamedToken { name: DEFAULT_NAME.to_owned(), role: Role::Edit, token }])
    }
}

impl NamedToken {
    /// No message quotes the line, since any of its words may be a token in the wrong place.
    fn parse(line: &str, earlier: &[Self]) -> Result<Option<Self>, String> {
        let words: Vec<_> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
        let [name, role, token] = words[..] else {
            let form = "write `NAME ROLE TOKEN`, such as `ann edit 3f9a1c..`, or else have only one token in the file";
            return if words.is_empty() { Ok(None) } else { Err(form.to_owned()) };
        };
        Name::parse(name).map_err(|_| "the name, which comes first, must be 1 to 64 letters, digits, `_` or `-`")?;
        let role = [Role::Read, Role::Steer, Role::Edit].into_iter().find(|it| role.eq_ignore_ascii_case(it.word()));
        let role = role.ok_or("the role, which comes second, must be `read`, `steer` or `edit`")?;
        let token = Token::new(token).map_err(|error| error.to_string())?;
        if earlier.iter().any(|other| other.token.matches(&token)) {
            return Err("an earlier line has the same token; give each its own".to_owned());
        }
        if earlier.len() == MAX_TOKENS {
            return Err(format!("there may be at most {MAX_TOKENS} tokens"));
        }
        Ok(Some(Self { name: name.to_owned(), role, token }))
    }
}

impl Role {
    fn word(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Steer => "steer",
            Self::Edit => "edit",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.word())
    }
}

impl Caller {
    pub fn anonymous(role: Role) -> Self {
        Self { access: Access { name: None, role }, token: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(text: &str, offered: &str) -> Option<(String, Role)> {
        Tokens::parse(text).unwrap().identify(offered).map(|it| (it.access.name.unwrap(), it.access.role))
    }

    #[test]
    fn a_file_has_one_token_alone_or_lines_with_names_and_roles() {
        assert_eq!(access(" #se=same\r\n", "#se=same"), Some(("default".into(), Role::Edit)));
        let text = "# Who\r\n\r\ngrafana\tRead  one # a dashboard\rann edit t#wo\nann edit three\n";
        assert_eq!(access(text, "one"), Some(("grafana".into(), Role::Read)));
        assert_eq!(access(text, "three"), Some(("ann".into(), Role::Edit)));
        assert_eq!(["ann", "edit", "t", "dashboard", ""].map(|word| access(text, word)), [const { None }; 5]);
        assert_eq!(Tokens::parse(text).unwrap().strongest().expose(), "t#wo");
    }

    #[test]
    fn a_mistake_is_named_by_its_line_and_quotes_nothing() {
        for (text, expected) in [
            ("ann edit one\nsecret", "line 2: write `NAME ROLE TOKEN`"),
            ("ann secret edit", "line 1: the role"),
            ("secret= edit ann", "line 1: the name"),
            ("ann edit secret\nbob read secret", "line 2: an earlier line has the same token"),
            ("ann edit sécret", "line 1: a token must be"),
            ("# ann edit secret", "there is no token"),
            ("\n", "a token must be"),
        ] {
            let message = Tokens::parse(text).unwrap_err().to_string();
            assert!(message.starts_with(expected) && !message.contains("cret"), "{message}");
        }
    }
}
