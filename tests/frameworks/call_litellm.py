import litellm
from harness import main


async def converse(url, prompts, stream):
    for prompt in prompts:
        messages = [{"role": "user", "content": prompt}]
        response = litellm.completion(model="a2a/dsh", api_base=url, messages=messages, stream=stream)
        if stream:
            yield "".join(chunk.choices[0].delta.content or "" for chunk in response)
        else:
            yield response.choices[0].message.content


main(converse)
