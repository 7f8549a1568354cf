//! Reads a duration.

use std::time::Duration;

use syn::{Error, Expr, Lit, Result};

use super::value::{Value, literal, word};
use crate::limits::Limits;

pub(super) fn parse(name: &str, expr: Expr, limits: &Limits) -> Result<Value<Duration>> {
    let Limits(range, allowed) = limits;
    let example = "write a number and a unit in quotes, such as \"30s\", \"500ms\" or \"1h 30m\"";
    let text = match literal(&expr) {
        Some(Lit::Str(text)) => word(text),
        Some(_) => {
            return Err(Error::new_spanned(expr, format!("`{name}` is a duration; {example}")));
        }
        None => return Ok(Value::Expr(expr.into())),
    };
    let fault = match humantime::parse_duration(&text) {
        Ok(duration) if range.contains(&duration) => return Ok(Value::Literal(duration)),
        Err(_) if text == "forever" && name == "wait" => return Ok(Value::Literal(Duration::MAX)),
        Err(error) if text != "forever" && error != humantime::DurationError::NumberOverflow => {
            format!("`{name}` is not a duration; {example}")
        }
        _ => format!("`{name}` is out of range; it must be from {allowed}"),
    };
    Err(Error::new_spanned(expr, fault))
}
