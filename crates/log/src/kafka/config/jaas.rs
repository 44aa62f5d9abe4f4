//! The value of `sasl.jaas.config`: `some.LoginModule required name="value" ..;`.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use super::Secret;

#[derive(Debug, Default)]
pub struct Jaas {
    /// The class name without its package.
    pub module: String,
    pub options: BTreeMap<String, Secret>,
}

enum Token {
    Text(String),
    Equals,
    End,
}

/// An error never quotes the text, any part of which may be a password.
pub fn parse(text: &str) -> Result<Jaas, &'static str> {
    let tokens = tokens(text)?;
    let [Token::Text(module), Token::Text(flag), rest @ ..] = &tokens[..] else {
        return Err("it must start with a login module and `required`");
    };
    if !matches!(flag.to_ascii_lowercase().as_str(), "required" | "requisite" | "sufficient" | "optional") {
        return Err("the login module must be followed by `required`");
    }
    let mut jaas = Jaas { module: module.rsplit('.').next().unwrap_or_default().to_owned(), ..Jaas::default() };
    let mut rest = rest;
    loop {
        rest = match rest {
            [Token::End] => return Ok(jaas),
            [Token::End, ..] => return Err("it must hold one login module, with nothing after the `;`"),
            [Token::Text(name), Token::Equals, Token::Text(value), rest @ ..] => {
                jaas.options.insert(name.clone(), Secret::new(value));
                rest
            }
            [] => return Err("it must end with `;` (a line that goes on needs a `\\` at its end)"),
            _ => return Err("each option must be written as name=\"value\""),
        };
    }
}

fn tokens(text: &str) -> Result<Vec<Token>, &'static str> {
    let mut chars = text.chars().peekable();
    let mut tokens = Vec::new();
    while let Some(first) = chars.next() {
        tokens.push(match first {
            '=' => Token::Equals,
            ';' => Token::End,
            '"' | '\'' => Token::Text(quoted(&mut chars, first).ok_or("a quote is not closed")?),
            _ if first.is_whitespace() => continue,
            _ => {
                let rest = std::iter::from_fn(|| chars.next_if(|c| !c.is_whitespace() && !"=;\"'".contains(*c)));
                Token::Text(std::iter::once(first).chain(rest).collect())
            }
        });
    }
    Ok(tokens)
}

fn quoted(chars: &mut Peekable<Chars<'_>>, quote: char) -> Option<String> {
    let mut text = String::new();
    loop {
        text.push(match chars.next()? {
            closing if closing == quote => return Some(text),
            '\\' => match chars.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                escaped => escaped,
            },
            plain => plain,
        });
    }
}
