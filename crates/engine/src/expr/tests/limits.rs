//! No text or data makes an expression panic, or run or grow without bound.

use super::check;
use crate::expr::{Binding, Env, EvalBudget, Expr, Scope, evaluate, functions};
use crate::record::{Body, Value};

#[test]
fn a_long_or_deep_expression_is_refused_by_name() {
    let refusal = |expr: String| evaluate(&expr, None).unwrap_err().to_string();
    assert!(refusal(format!("'{}'", "a".repeat(16 << 10))).contains("limit of 16 KiB"));
    for (open, close) in [("(", ")"), ("[", "]"), ("abs(", ")"), ("", "+1"), ("", ".a"), ("", "[0]"), ("key?1:", "")] {
        for levels in [70, 2_000] {
            let message = refusal(format!("{}key{}", open.repeat(levels), close.repeat(levels)));
            assert!(message.contains("limit of 64 levels"), "{levels} of {open}{close}: {message}");
        }
    }
    assert_eq!(evaluate(&format!("{}value{}", "abs(".repeat(60), ")".repeat(60)), Some("-1")).unwrap(), "1");
    assert_eq!(evaluate(&format!("{}true", "value || ".repeat(200)), Some("false")).unwrap(), "true");
}

#[test]
fn work_is_bounded_and_no_operator_hides_that() {
    check(
        &format!("\"{}\"", "a".repeat(1 << 20)),
        r#"
        range(1000000000000) // error: limit of ten million evaluation steps
        size(range(1000000000000)) > 0 || true // error: ten million
        range(1000).all(i, value.startsWith('a')) // error: ten million
        range(1000).exists(i, value.startsWith('b') || i == 999) // error: ten million
        cel.bind(all, range(10000), all.map(i, all.slice(0, 1).size() + size(all)).sum()) // 100010000
        "#,
    );
}

#[test]
fn a_search_is_charged_for_all_that_it_reads() {
    check(
        &format!("\"{}\"", "a".repeat(100_000)),
        r#"
        value.replace_regex('a*b|a', '') // error: ten million
        value.replace_regex('a.*b|(a)', '$1') // error: ten million
        size(value.replace_regex('a', 'bb')) // 200000
        size(value.replace_regex('(a)(a)', '$2')) // 50000
        size(value.capture('(?P<all>a+)').all) // 100000
        value.matches(r'(?i)error|warning|\d+ ms|timeout') // false
        "#,
    );
    // No DFA can hold this pattern's states for such a text.
    let mut random = fastrand::Rng::with_seed(1);
    let text: String = (0..100_000).map(|_| if random.bool() { 'a' } else { 'b' }).collect();
    check(
        &format!("\"{text}\""),
        r#"
        value.matches('a[ab]{2000}[cd]') // error: ten million
        value.matches('a[ab]{20}[cd]') // false
        "#,
    );
}

#[test]
fn a_pattern_from_a_record_is_charged_for_its_size() {
    check(
        "0",
        r#"
        range(1900).exists(i, 'a'.matches(r'\pL{30}' + string(value))) // error: ten million
        range(1900).exists(i, 'a'.matches(r'(?i)[\W_]' + string(value))) // error: ten million
        range(1900).exists(i, 'a'.matches(r'^\d+-' + string(value))) // false
        "#,
    );
    let groups = evaluate(&format!("'a'.matches('{}')", "(a?)".repeat(3000)), None).unwrap_err();
    assert!(groups.to_string().contains("too many groups"), "{groups}");
}

#[test]
fn a_searchs_charge_does_not_depend_on_the_searches_before_it() {
    let expr = Expr::compile("value.replace_regex('a[ab]{16}c', '')", &Scope::default().with(Binding::RECORD)).unwrap();
    let spent = |seed, length| {
        let mut random = fastrand::Rng::with_seed(seed);
        let text = Value::text((0..length).map(|_| if random.bool() { 'a' } else { 'b' }).collect::<String>());
        let budget = EvalBudget::default();
        expr.eval(&Env { value: &Body::Owned(&text), ..Env::new(&budget) }).unwrap();
        budget.spent()
    };
    // Any one of these texts fits in the cache, and a few together do not.
    let first = spent(0, 8000);
    assert!((1..8).all(|seed| spent(seed, 8000) == first));
}

#[test]
fn long_and_short_searches_find_what_the_regex_crate_finds() {
    let patterns = ["", "a*", r"\bé|b", "(a|ab)(c|bcd)?", "(?m)^|$", "(?i)É+?", r"\<a", "(.)(.)$", "^(a)", r"(a)\B"];
    let mut random = fastrand::Rng::with_seed(3);
    for (pattern, length) in patterns.into_iter().flat_map(|pattern| [0, 5, 300].map(|length| (pattern, length))) {
        let text: String = (0..length).map(|_| random.choice(['a', 'b', 'c', 'é', ' ', '\n']).unwrap()).collect();
        // The alternative that never matches makes a search of 300 characters count as long.
        let pattern = format!("(?P<all>{pattern})|z{{4000}}");
        let regex = regex::Regex::new(&pattern.replace(r"\b", r"(?-u:\b)").replace(r"\B", r"(?-u:\B)")).unwrap();
        let first = regex.captures(&text).map(|groups| groups["all"].to_owned());
        let expected = serde_json::json!([regex.is_match(&text), first, regex.replace_all(&text, "<$2>")]);
        let expr = format!(
            "cel.bind(first, value.capture(r'{pattern}'),
                [value.matches(r'{pattern}'), first == null ? null : first.all, value.replace_regex(r'{pattern}', '<$2>')])"
        );
        let found = evaluate(&expr, Some(&serde_json::json!(text).to_string())).unwrap();
        assert_eq!(serde_json::from_str::<serde_json::Value>(&found).unwrap(), expected, "{pattern} in {text:?}");
    }
}

#[test]
fn loops_are_charged_for_each_turn() {
    let scope = Scope::default().with(Binding::RECORD);
    let expr = Expr::compile("value.all(a, value.all(b, a == b))", &scope).unwrap();
    let (list, budget) = (Value::List(vec![Value::Null; 100].into()), EvalBudget::of(10_000));
    let env = Env { value: &Body::Owned(&list), ..Env::new(&budget) };
    assert!(expr.test(&env).unwrap_err().to_string().contains("ten million"));
    budget.reset();
    assert_eq!(expr.test(&env), Ok(true));
}

#[test]
fn a_value_cannot_outgrow_a_record() {
    check(
        &format!("\"{}\"", "a".repeat(1 << 20)),
        r#"
        range(100).map(i, value) // error: limit of 16 MiB
        'aaaaaaaaaaaaaaaaaaaa'.replace('a', value) // error: limit of 16 MiB
        'aaaaaaaaaaaaaaaaaaaa'.replace_regex('a', value) // error: limit of 16 MiB
        range(100).map(i, '').join(value) // error: limit of 16 MiB
        'a'.matches(value) // error: limit of 16 KiB
        'a'.matches(r'(\pL{100}){100}') // refused: limit of 2 MiB
        "#,
    );
    check(&format!("{}{}", "[".repeat(128), "]".repeat(128)), "[value] // error: limit of 128 levels");
}

#[test]
fn no_function_panics_on_awkward_arguments() {
    let awkward = r#"[null, true, 0, -1, 2, 28, -28, 9223372036854775807, -9223372036854775808, -0.0, 0.5, 1e308,
        double('NaN'), parse_json('1e999'), parse_json('-99999999999999999999'), decimal('79228162514264337593543950335'),
        decimal('1e-28'), '', 'é%', '%.99f%e%d%s', '%255Y%N%s%Z', '(?P<a>é)|', '$a$', '-23:59', b'\xff', [], [1e308, [2]],
        [decimal('1e-28'), 1, 2, 'é'], {'a': 1}, timestamp('0001-01-01'), timestamp('9999-12-31T23:59:59.999999999Z'),
        duration('-9223372036854775808ns'), optional.none(), optional.of(1)]"#;
    let scope = Scope::default().with(Binding::RECORD);
    let Some(Value::List(awkward)) = Expr::compile(awkward, &scope).unwrap().constant().cloned() else { panic!() };

    let mut texts: Vec<_> =
        ["+", "-", "*", "/", "%", "<", "==", "in"].map(|op| format!("value[0] {op} value[1]")).into();
    let args = ["value[0]", "value[1]", "value[2]", "value[3]"];
    for (name, count) in functions::names().flat_map(|name| (1..=4).map(move |count| (name, count))) {
        texts.push(format!("{name}({})", args[..count].join(", ")));
        texts.push(format!("value[0].{name}({})", args[1..count].join(", ")));
    }
    let mut random = fastrand::Rng::with_seed(1);
    let mut successes = 0;
    for expr in texts.iter().filter_map(|text| Expr::compile(text, &scope).ok()) {
        let seconds = if format!("{expr:?}").contains("[1]") { &awkward[..] } else { &awkward[..1] };
        for (a, b) in awkward.iter().flat_map(|a| seconds.iter().map(move |b| (a, b))) {
            let mut any = || random.choice(awkward.iter()).unwrap().clone();
            let value = Value::List(vec![a.clone(), b.clone(), any(), any()].into());
            successes += usize::from(
                expr.eval(&Env { value: &Body::Owned(&value), ..Env::new(&EvalBudget::default()) }).is_ok(),
            );
        }
    }
    assert!(successes > 1_000, "only {successes} calls got past the checks of types");
}

#[test]
fn damaged_text_is_refused_at_a_place_inside_it() {
    let whole: Vec<char> =
        "value.?a.orValue([1u, -2.5e3]).map(é, {'k\\n': has(é.b) ? r\"\\d\" : !é[0]})".chars().collect();
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..150 {
        let mut damaged = whole.clone();
        damaged[random.usize(..whole.len())] = *random.choice(&whole).unwrap();
        damaged.drain(random.usize(..whole.len() / 2)..whole.len() / 2);
        let text = String::from_iter(damaged);
        let error = Expr::compile(&text, &Scope::default()).unwrap_err();
        assert!(text.is_char_boundary(error.offset), "{text}: {error:?}");
        assert_ne!(error.message, "the expression cannot be parsed", "{text}");
    }
}
