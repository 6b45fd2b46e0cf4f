"""Depths and roles in Transformers' architectures, against their forward passes."""

import pytest
from peers import zoo
from peers.depths import check_model, check_names_alone, check_roles, check_starter
from peers.forward_order import first_uses

KINDS = {
    "encoders": """BertForMaskedLM RobertaForSequenceClassification DistilBertForMaskedLM
        AlbertForMaskedLM ElectraForPreTraining DebertaV2ForMaskedLM ModernBertForMaskedLM
        MPNetModel XLNetLMHeadModel XLMModel FunnelModel MobileBertModel""",
    "decoders": """GPT2LMHeadModel GPTNeoXForCausalLM OPTForCausalLM BloomForCausalLM
        FalconForCausalLM LlamaForCausalLM Gemma2ForCausalLM PhiForCausalLM Qwen3ForCausalLM
        RwkvForCausalLM MambaForCausalLM JambaForCausalLM Lfm2Model""",
    "experts": """MixtralForCausalLM Qwen2MoeForCausalLM DeepseekV3ForCausalLM GptOssForCausalLM
        OlmoeForCausalLM""",
    "encoder-decoders": """T5ForConditionalGeneration BartForConditionalGeneration MarianMTModel
        PegasusForConditionalGeneration M2M100ForConditionalGeneration
        T5GemmaForConditionalGeneration""",
    "multimodal": """CLIPModel SiglipModel AlignModel BlipForConditionalGeneration ViltModel
        FlavaModel GitForCausalLM LlavaForConditionalGeneration PaliGemmaForConditionalGeneration
        SamModel""",
    "speech": """WhisperForConditionalGeneration Wav2Vec2ForCTC HubertForCTC WavLMModel SEWModel
        Wav2Vec2BertModel Wav2Vec2ConformerModel Data2VecAudioModel ASTForAudioClassification
        Speech2TextForConditionalGeneration SpeechT5ForSpeechToText
        MoonshineForConditionalGeneration""",
    "vision": """ViTForImageClassification ViTMAEForPreTraining SwinForImageClassification
        ConvNextV2ForImageClassification Dinov2Model SegformerForSemanticSegmentation CvtModel
        DPTForDepthEstimation GLPNForDepthEstimation LevitModel PvtModel VideoMAEModel
        UperNetForSemanticSegmentation""",
    "detectors": """DetrForObjectDetection ConditionalDetrForObjectDetection YolosForObjectDetection
        DeformableDetrForObjectDetection DabDetrForObjectDetection RTDetrForObjectDetection
        DFineForObjectDetection OwlViTForObjectDetection GroundingDinoForObjectDetection
        MaskFormerForInstanceSegmentation Mask2FormerForUniversalSegmentation""",
}
ARCHITECTURES = " ".join(KINDS.values()).split()
REFUSED = {"Lfm2Model", "T5GemmaForConditionalGeneration", "Wav2Vec2ConformerModel"}
# In these a head's output goes back into the model, as a detector's boxes do when it refines them,
# or no shape tells which layer reads which. So `output` is not quite what runs last.
UNEVEN_ENDS = {
    *("AlignModel", "FlavaModel", "SiglipModel", "SamModel", "MaskFormerForInstanceSegmentation"),
    *(f"{name}ForObjectDetection" for name in ("ConditionalDetr", "DeformableDetr", "DabDetr")),
    *(f"{name}ForObjectDetection" for name in ("RTDetr", "DFine", "GroundingDino")),
}


def test_at_most_one_in_seven_is_refused():
    assert set(ARCHITECTURES) > REFUSED
    assert 7 * len(REFUSED) <= len(ARCHITECTURES)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")  # its checks read values
    model, inputs, call = zoo.transformers_model(name)
    uses = first_uses(model, inputs, call)
    layer_decay = check_model(model, uses, name in REFUSED, released=name)
    check_names_alone(model, uses)
    check_roles(model, uses, layer_decay, ends=name not in UNEVEN_ENDS)
    check_starter(model)
