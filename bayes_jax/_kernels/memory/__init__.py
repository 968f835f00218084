"""The devices at hand, and loops that keep working memory within their bounds."""
