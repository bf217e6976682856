use super::{like::Pattern, *};

fn filter(text: &str) -> Result<Option<Box<Filter>>, Refusal> {
    Filter::of(&GroupSettings { filter: text.into(), ..Default::default() })
}

#[test]
fn conditions_are_true_false_or_unknown_as_in_sql() {
    let properties =
        [("n", "10"), ("s", "it's 5%"), ("big", "9007199254740993"), ("a-b", "é"), ("on", "True")];
    let properties = properties.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
    let true_ones = [
        "n > 9",
        "n < '9'",
        "n = 1e1",
        "-1.5 < n",
        "n != 3 and n <> 4",
        "big > 9007199254740992",
        "on = TRUE",
        "n BETWEEN 10 AND 10",
        "n NOT BETWEEN 1 AND 9 AND n IN (1, 10)",
        "n IN (NULL, 10)",
        "no IS NULL",
        "n IS NOT NULL",
        "s = 'it''s 5%'",
        "s LIKE 'i_%5%'",
        "s LIKE '%!%' ESCAPE '!'",
        "\"a-b\" LIKE '_'",
        "no = 1 OR n = 10",
        "n = 10 OR n = 1 AND n = 2",
        "NOT n = 1 AND NOT NOT n = 10",
    ];
    let false_ones = [
        "no = 1 AND n = 1",
        "(n = 10 OR n = 1) AND n = 2",
        "s LIKE 'IT%'",
        "s LIKE '%5'",
        "N IS NOT NULL",
        "n NOT IN (10, NULL)",
    ];
    let unknown_ones = [
        "no = 1",
        "NOT no = 1",
        "no <> 'a'",
        "s > 1",
        "n = NULL",
        "n NOT IN (1, NULL)",
        "no NOT LIKE '%'",
        "no = 1 OR n = 1",
    ];
    for (texts, expected) in [(&true_ones[..], Some(true)), (&false_ones, Some(false)), (&unknown_ones, None)]
    {
        for text in texts {
            assert_eq!(
                filter(text).unwrap().unwrap().condition.unwrap().holds(&properties),
                expected,
                "{text}"
            );
        }
    }
}

#[test]
fn a_fault_is_refused_with_its_position() {
    for (text, fault) in [
        ("a =", "position 4: expected a property or a value, found the end"),
        ("é == 1", "position 4: expected a property or a value, found \"=\""),
        ("a = 'b", "position 5: this ' is never closed"),
        ("a = 1 b", "position 7: expected AND, OR or the end"),
        ("(a = 1", "position 7: expected )"),
        ("a", "position 2: expected a comparison"),
        ("a IN ()", "position 7"),
        ("a = 1x", "position 5: \"1x\" is not a number"),
        ("a = 1; b", "position 6: ';' has no meaning"),
        ("a LIKE 'b!' ESCAPE '!'", "position 8: its escape"),
        (&"(".repeat(4000), "position 33: it is nested 33 deep"),
        (&" ".repeat(4097), "the filter's size in bytes is 4097"),
    ] {
        let refusal = filter(text).err().unwrap();
        assert!(refusal.message.contains(fault), "{text}: {refusal}");
    }
    assert!(filter(" ").unwrap().is_none());
    assert!(filter(&format!("{}a = 1{}", "(".repeat(32), ")".repeat(32))).is_ok());
}

#[test]
fn like_agrees_with_its_definition() {
    fn by_definition(pattern: &[u8], text: &[u8]) -> bool {
        match pattern {
            [] => text.is_empty(),
            [b'%', rest @ ..] => (0..=text.len()).any(|skip| by_definition(rest, &text[skip..])),
            [first, rest @ ..] => {
                text.first().is_some_and(|c| [*c, b'_'].contains(first)) && by_definition(rest, &text[1..])
            }
        }
    }
    let words = |letters: &'static str| {
        let base = letters.len();
        (0..5).flat_map(move |length| {
            (0..base.pow(length)).map(move |n| {
                (0..length).map(|at| &letters[n / base.pow(at) % base..][..1]).collect::<String>()
            })
        })
    };
    for (pattern, text) in
        words("ab%_").flat_map(|pattern| words("ab").map(move |text| (pattern.clone(), text)))
    {
        let expected = by_definition(pattern.as_bytes(), text.as_bytes());
        assert_eq!(Pattern::new(&pattern, None).unwrap().matches(&text), expected, "{text} LIKE {pattern}");
    }
}
