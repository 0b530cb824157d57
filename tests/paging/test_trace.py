"""A message's story in a queue that is paged."""


def test_its_place_is_presumed_since_a_search_would_read_every_page(producer, api, backlogs, name):
    producer.send(f"/queue/{name}", "", {"correlation-id": name})
    backlogs.fill(name, 200)

    ((place,),) = (story["now"] for story in api.do("GET", "trace", id=name)["stories"])

    assert (place["state"], place["is_presumed"]) == ("ready", True)
    assert place["text"].endswith("That goes by its last event, and could not be checked.")
