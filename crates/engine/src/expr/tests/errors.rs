//! What a person is told.

use super::check;
use crate::expr::{ExpressionError, evaluate};

#[test]
fn a_missing_field_is_named() {
    check(
        r#"{"a": {"b": null}, "n": 1, "list": [1]}"#,
        r#"
        value.total > 1 // error: missing field `total` in `value`
        value.a.c // error: missing field `c` in `value.a`
        value.a.b.c // error: missing field `c`: `value.a.b` is null
        value.list[3] // error: index 3 is out of range: the size of `value.list` is 1
        headers.trace // error: missing header `trace`
        coalesce(value.a.b.c, value.list[3], headers.trace, 7) // 7
        coalesce(value.n / 0, 7) // error: division by zero
        value.n && true // error: must be true or false, not int
        timestamp(20250300 + value.n) // error: looks like a date
        "#,
    );
}

#[test]
fn mistakes_in_the_text_are_refused_at_load() {
    check(
        "null",
        r#"
        vaule.a // refused: unknown name `vaule`; did you mean `value`?
        total > 1 // refused: a field is `value.total`
        [1].map(item, iten) // refused: did you mean `item`?
        vars.limit // refused: unknown variable `vars.limit`
        state // refused: it belongs to `fold`
        true || rond(1.5) // refused: unknown function `rond`; did you mean `round`?
        key.starts_with('a') // refused: did you mean `startsWith`?
        key.toLowerCase() // refused: did you mean `lowerAscii`?
        base64.encod('a') // refused: did you mean `base64.encode`?
        now() // refused: no function reads the wall clock
        sum(value.a) // refused: is an aggregate function
        round() // refused: `round` takes 1 or 2 arguments, not 0
        key.trim(1) // refused: `trim` takes no arguments, not 1
        trim(key) // refused: write x.trim(..)
        key.matches('(') // refused: invalid pattern: unclosed group
        key.replace_regex('[' + 'a', '') // refused: invalid pattern
        key.capture('(a)') // refused: named groups
        '%q'.format([key]) // refused: after % write one of
        format_time(timestamp, '%Y-%') // refused: invalid time format
        format_time(timestamp, 'yyyy-MM-dd') // refused: as for strftime
        parse_time(key, '%H:%M') // refused: invalid time format
        timestamp.getHours('Europe/Pariss') // refused: unknown time zone
        timestamp > timestamp('yesterday') // refused: RFC 3339
        duration('5 minutes') // refused: not a duration
        value.a = 1 // refused: write `==`
        value.a and value.b // refused: write `&&`
        value.day > 2025-03-01 // refused: taken for a subtraction
        round(value.a // refused: ends too soon
        "#,
    );
}

#[test]
fn a_fault_has_its_column_in_characters() {
    let column = |expr| match evaluate(expr, None) {
        Err(ExpressionError::Invalid { column, .. }) => column,
        other => panic!("{other:?}"),
    };
    assert_eq!(["'ééé' + nope", "'ééé' + nope(1)", "'ééé' + )", "'é' +\n  nope"].map(column), [9, 9, 9, 9]);
}

#[test]
fn a_value_that_is_not_json_is_told_apart() {
    assert!(matches!(evaluate("1", Some("{")), Err(ExpressionError::BadValue(_))));
}
