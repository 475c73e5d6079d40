"""A user's agent that makes two calls, and starts its second prompt afresh. Each reply should be `take`."""

from openai import OpenAI


def run(task, base_url, api_key):
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        answers = [
            client.chat.completions.create(model="actor", messages=[{"role": "user", "content": text}], temperature=0)
            for text in ("key", "note")
        ]
    return sum(answer.choices[0].message.content == "take" for answer in answers) / 2
