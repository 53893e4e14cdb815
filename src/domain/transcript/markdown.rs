//! A model's Markdown as HTML that is safe to put in a page.

use std::sync::LazyLock;

use ammonia::{Builder, UrlRelative};
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd, html};

/// An HTML parser takes quadratic time in the depth. Deeper text is shown as it is.
const MAX_DEPTH: i32 = 100;

static SANITIZER: LazyLock<Builder> = LazyLock::new(|| {
    let mut sanitizer = Builder::default();
    sanitizer.url_schemes(["http", "https", "mailto"].into()).url_relative(UrlRelative::Deny);
    sanitizer.rm_tags(["img"]).set_tag_attribute_value("a", "target", "_blank");
    sanitizer
});

pub fn render(markdown: &str) -> String {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH;
    let mut events: Vec<_> = Parser::new_ext(markdown, options).map(as_text).collect();
    let mut depths = events.iter().scan(0, |depth, event| {
        *depth +=
            i32::from(matches!(event, Event::Start(_))) - i32::from(matches!(event, Event::End(_)));
        Some(*depth)
    });
    if depths.any(|depth| depth > MAX_DEPTH) {
        let start = Event::Start(Tag::CodeBlock(CodeBlockKind::Indented));
        events = vec![start, Event::Text(markdown.into()), Event::End(TagEnd::CodeBlock)];
    }
    let mut unsafe_html = String::new();
    html::push_html(&mut unsafe_html, events.into_iter());
    SANITIZER.clean(&unsafe_html).to_string()
}

/// HTML is shown instead of dropped, since a coding agent often talks about it. An image becomes a link,
/// so that nothing is fetched unasked.
fn as_text(event: Event<'_>) -> Event<'_> {
    match event {
        Event::Html(text) | Event::InlineHtml(text) => Event::Text(text),
        Event::Start(Tag::HtmlBlock) => Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)),
        Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::CodeBlock),
        Event::Start(Tag::Image { link_type, dest_url, title, id }) => {
            Event::Start(Tag::Link { link_type, dest_url, title, id })
        }
        Event::End(TagEnd::Image) => Event::End(TagEnd::Link),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn html_stays_text_and_only_web_links_lead_anywhere() {
        assert_eq!(
            render("a <b onclick=x>**b**"),
            "<p>a &lt;b onclick=x&gt;<strong>b</strong></p>\n"
        );
        assert_eq!(
            render("<script>x</script>"),
            "<pre><code>&lt;script&gt;x&lt;/script&gt;</code></pre>\n"
        );
        for link in ["[x](javascript:alert(1))", "[x](data:text/html,x)", "[x](/admin)"] {
            assert!(!render(link).contains("href"), "{link}");
        }
        let image = render("![x](https://a.example/x.png)");
        assert!(image.contains(r#"<a href="https://a.example/x.png""#) && !image.contains("<img"));
    }

    #[test]
    fn text_that_is_nested_too_deeply_is_shown_as_it_is() {
        assert!(render(&("> ".repeat(50) + "x")).starts_with("<blockquote>"));
        assert!(render(&("> ".repeat(50_000) + "x")).starts_with("<pre><code>&gt; &gt;"));
    }
}
