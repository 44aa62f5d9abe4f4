//! What the engine relies on: scopes, projections, shapes and aggregate calls.

use crate::expr::{Binding, Env, EvalBudget, Expr, Scope, Scratch, Shape, Source};
use crate::record::{Body, Value};
use anabranch_types::batch::HeadersBuf;

fn scope(limit: Value) -> Scope {
    Scope::new(vec![("limit".into(), limit)].into())
}

fn compile(text: &str) -> Expr {
    Expr::compile(text, &scope(Value::Int(5)).with(Binding::RECORD).with([Binding::Source, Binding::Sequence])).unwrap()
}

#[test]
fn names_are_read_from_the_environment() {
    let budget = EvalBudget::default();
    let source = Source { topic: "t", partition: 2, offset: 9 };
    let env = Env { key: Some(b"k"), timestamp: 1_500, source, sequence: 3, ..Env::new(&budget) };
    let all = compile("[key, timestamp, source.offset, source, sequence, vars.limit]").eval(&env).unwrap();
    assert_eq!(all.to_string(), r#"["k","1970-01-01T00:00:01.500Z",9,{"topic":"t","partition":2,"offset":9},3,5]"#);
    let error = compile("key").eval(&Env { key: Some(b"\xff"), ..env }).unwrap_err();
    assert!(error.to_string().contains("key_format"), "{error}");
}

#[test]
fn the_last_header_of_a_name_counts() {
    let (budget, mut headers) = (EvalBudget::default(), HeadersBuf::default());
    headers.push(b"a", Some(b"1"));
    headers.push(b"b", None);
    headers.push(b"a", Some(b"2"));
    let env = Env { headers: headers.as_wire(), ..Env::new(&budget) };
    let all = compile("[headers.a, has(headers.b), headers[?'c'].orValue('none'), headers]").eval(&env).unwrap();
    assert_eq!(all.to_string(), r#"["2",true,"none",{"a":"2","b":null}]"#);
}

#[test]
fn only_the_fields_that_are_named_are_read() {
    let expr = compile("value.a.x + value['b'] + value.?c.orValue(0) > 0 || has(value.d) || [1].all(value, value.e)");
    assert_eq!(Vec::from_iter(expr.reads().fields()), ["a", "b", "c", "d"]);
    assert!(!expr.reads().is_whole());
    assert!(compile("value[key]").reads().is_whole());
}

#[test]
fn random_depends_on_the_sequence_alone_and_differs_with_each_call() {
    let expr = compile("[random(), random()]");
    let draw = |sequence| match expr.eval(&Env { sequence, ..Env::new(&EvalBudget::default()) }) {
        Ok(Value::List(pair)) => [0, 1].map(|at| pair[at].to_double().unwrap()),
        other => panic!("{other:?}"),
    };
    assert_eq!(draw(7), draw(7));
    assert_ne!(draw(7)[0], draw(7)[1]);
    let mut tenths = [0; 10];
    (0..1_000).flat_map(draw).for_each(|number| tenths[(number * 10.0) as usize] += 1);
    assert!(tenths.iter().all(|count| (150..250).contains(count)), "{tenths:?}");
}

#[test]
fn canonical_text_ignores_spelling_but_not_meaning() {
    assert_eq!(compile("( value.a>vars.limit ) // big").canonical(), compile("value.a > 5").canonical());
    assert_eq!(compile("key == 'a'").canonical(), compile("key==\"a\"").canonical());
    assert_ne!(compile("(1 + 2) * sequence").canonical(), compile("1 + 2 * sequence").canonical());
}

#[test]
fn canonical_text_has_only_the_variables_that_are_read() {
    let canonical = |text, limit, other| {
        let vars = vec![("limit".into(), Value::Int(limit)), ("other".into(), Value::Int(other))];
        Expr::compile(text, &Scope::new(vars.into())).unwrap().canonical().to_owned()
    };
    for text in
        ["vars.limit", "vars['limit']", "vars.?limit.orValue(0)", "vars[?'limit'].orValue(vars.?absent.orValue(0))"]
    {
        assert_eq!(canonical(text, 1, 1), canonical(text, 1, 2), "{text}");
        assert_ne!(canonical(text, 1, 1), canonical(text, 2, 1), "{text}");
    }
    assert_ne!(canonical("vars.values()", 1, 1), canonical("vars.values()", 1, 2));
    assert!(compile("vars.limit").reads_vars() && !compile("value.vars + 'vars' // vars").reads_vars());
}

#[test]
fn a_refusal_does_not_show_a_variable() {
    let scope = scope(Value::text("(secret".repeat(20))).with(Binding::RECORD);
    for text in ["key.matches(vars.limit)", "timestamp.getHours(vars.limit)"] {
        let error = Expr::compile(text, &scope).unwrap_err();
        assert!(!error.message.contains("secret"), "{error}");
    }
}

#[test]
fn a_failure_does_not_show_a_hidden_variable_or_what_was_made_from_it() {
    let failure = |value: Value, text: &str| {
        let expr = Expr::compile(text, &scope(value).hiding("limit").with(Binding::RECORD)).unwrap();
        let (budget, record) = (EvalBudget::default(), Value::Map(Vec::new().into()));
        expr.eval(&Env { value: &Body::Owned(&record), ..Env::new(&budget) }).unwrap_err().to_string()
    };
    for text in [
        "int(vars.limit)",
        "int(vars['limit'].upperAscii())",
        "vars.values().map(x, timestamp(x.substring(1)))",
        "value[vars.limit]",
        "[1][vars.limit]",
        "parse_time('1', vars.limit + string(key))",
        "format_time(timestamp, '%Y', vars.limit + string(key))",
    ] {
        let message = failure(Value::text("hunter2"), text);
        assert!(!message.to_lowercase().contains("unter"), "{message}");
    }
    assert!(failure(Value::Int(4711), "[1][vars.limit + 1]").starts_with("index (the rest is hidden"));
    assert_eq!(failure(Value::Int(4711), "value.total > vars.limit"), "missing field `total` in `value`");
    assert!(failure(Value::Int(4711), "int('twelve')").contains("twelve"));
}

#[test]
fn aggregate_calls_are_lifted_out_in_order() {
    let result = scope(Value::Int(5));
    let lift = |text| Expr::compile_aggregate(text, &result.with(Binding::RECORD), &result);
    let (rest, calls) = lift("top(value.a, value.b, vars.limit).sum() / count()").unwrap();
    assert_eq!(Vec::from_iter(calls.iter().map(|call| (call.function, call.offset))), [("top", 0), ("count", 42)]);
    assert_eq!(calls[0].args[2].constant(), Some(&Value::Int(5)));
    let aggregates = &[Value::List(vec![Value::Int(1), Value::Int(2)].into()), Value::Int(2)];
    assert_eq!(rest.eval(&Env { aggregates, ..Env::new(&EvalBudget::default()) }), Ok(Value::Double(1.5)));

    assert!(lift("sum(count())").unwrap_err().message.contains("not inside another"));
    assert!(lift("value.a").unwrap_err().message.contains("only inside an aggregate call"));
    assert!(lift("sum()").unwrap_err().message.contains("takes 1 argument"));
}

#[test]
fn a_shape_gives_the_same_in_scratch_space() {
    let list = Shape::List(vec![Shape::Literal(Value::Null), Shape::Expr(compile("sequence"))]);
    let shape = Shape::Object(vec![("b".into(), Shape::Expr(compile("value"))), ("a".into(), list)]);
    let (budget, mut scratch) = (EvalBudget::default(), Scratch::default());
    for sequence in 0..2 {
        let env = Env { value: &Body::Owned(&Value::Bool(true)), sequence, ..Env::new(&budget) };
        let expected = format!(r#"{{"b":true,"a":[null,{sequence}]}}"#);
        assert_eq!(shape.eval(&env).unwrap().to_string(), expected);
        assert_eq!(shape.eval_into(&env, &mut scratch).unwrap().to_value().unwrap().to_string(), expected);
    }
}
