"""Who gets what: subscriptions, credit, routing and transactions. It knows neither frames nor Redis."""
